#pragma once

// Rules that every back end follows, written once. All are constexpr, so GPU kernels call them too.

#include "backend/step_plan.h"
#include "checkpoint/model_config.h"

namespace qwick {

// The delta rule's state cannot be rewound. So a slot keeps the state after `folded` tokens, and a ring with
// the key, corrected value and decay of each token since; position p lies at p % kRingTokens. Taking tokens
// back only lowers `length`. Sequences of up to kMaxShortRows rows append to the ring. Longer ones, which are
// prompt chunks, go through the chunked scan and leave it empty.
constexpr int kMaxShortRows = 8;
constexpr int kRingTokens = 2 * kMaxShortRows;

// The convolution's inputs have a ring of their own, with position p at p % kConvRingTokens.
constexpr int kConvRingTokens = kRingTokens + kConvTaps - 1;

// Where a slot stands. It lives on the device and advances there.
struct SlotCursor {
  int32_t length = 0;
  int32_t folded = 0;  // at 0 the state is zero, whatever its memory holds
  TokenId last_sampled = 0;
};

// One sequence of the current step, with its cursor looked up.
struct ResolvedSequence {
  int32_t slot = 0;
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t position = 0;    // of the first row
  int32_t folded = 0;      // the ring holds positions [folded, position)
  int32_t fold_until = 0;  // if above `folded`, the state after this many tokens is to be stored

  constexpr bool is_short() const { return num_rows <= kMaxShortRows; }
};

// Looks up where a sequence stands, and moves its cursor past the step.
constexpr ResolvedSequence advance(const StepSequence& sequence, SlotCursor& cursor) {
  if (sequence.starts != 0) cursor = {};
  ResolvedSequence resolved{sequence.slot, sequence.first_row, sequence.num_rows,
                            cursor.length, cursor.folded,      cursor.folded};
  cursor.length += sequence.num_rows;
  if (!resolved.is_short()) {
    resolved.fold_until = cursor.length;
  } else if (cursor.length - cursor.folded > kRingTokens) {
    resolved.fold_until = sequence.confirmed_length;
  }
  cursor.folded = resolved.fold_until;
  return resolved;
}

// A slot's history of one token: how often the output holds it, and whether the prompt does.
using TokenCount = uint32_t;
constexpr TokenCount kInPrompt = 1U << 31;

constexpr float penalise(float logit, TokenCount count, const Sampling& sampling) {
  if (count == 0) return logit;
  logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
  const TokenCount in_output = count & ~kInPrompt;
  if (in_output == 0) return logit;
  return logit - sampling.presence_penalty - sampling.frequency_penalty * static_cast<float>(in_output);
}

// A draw is the kept token with the largest logit / temperature - log(-log(u)), which is exactly a draw from
// the softmax. This gives u, in (0, 1). It depends on nothing but the seed, the position of the row and the
// token, so a seeded reply is the same in any batch, after preemption and on any device.
constexpr float sampling_noise(uint64_t seed, int32_t position, TokenId token) {
  const uint64_t bits = random_bits(random_bits(seed, position), token);
  return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace qwick
