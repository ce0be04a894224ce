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
static_assert(kMaxDrafts < kMaxShortRows);
constexpr int kRingTokens = 2 * kMaxShortRows;

// The convolution's inputs, and the hidden states that the MTP layer reads, have rings with position p at
// p % kConvRingTokens.
constexpr int kConvRingTokens = kRingTokens + kConvTaps - 1;

// Where a slot stands. It lives on the device and advances there.
struct SlotCursor {
  int32_t length = 0;
  int32_t folded = 0;  // at 0 the state is zero, whatever its memory holds
  TokenId last_sampled = 0;
  TokenId drafts[kMaxDrafts] = {};

  constexpr TokenId resolve(TokenId planned) const {
    return planned >= 0 ? planned : planned == kLastSampled ? last_sampled : drafts[drafted_token(planned)];
  }
};

// One sequence of the current step, with its cursor looked up.
struct ResolvedSequence {
  int32_t slot = 0;
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t position = 0;    // of the first row
  int32_t folded = 0;      // the ring holds positions [folded, position)
  int32_t fold_until = 0;  // if above `folded`, the state after this many tokens is to be stored
  int32_t num_drafts = 0;  // up to its last row

  constexpr bool is_short() const { return num_rows <= kMaxShortRows; }
  // How many of the cursor's drafts lie at or before this row. The last one, if any, is the row's own token.
  constexpr int drafts_through(int row) const { return row - (first_row + num_rows - 1 - num_drafts); }
};

// Looks up where a sequence stands, and moves its cursor past the step. The caller then resolves each row's
// token, and keeps those of the drafts in the cursor.
constexpr ResolvedSequence advance(const StepSequence& sequence, int draft_depth, SlotCursor& cursor) {
  if (sequence.start_length != kContinue) {
    cursor.length = sequence.start_length;
    if (cursor.folded > cursor.length) cursor.folded = cursor.length;
  }
  ResolvedSequence resolved{sequence.slot, sequence.first_row, sequence.num_rows,  cursor.length,
                            cursor.folded, cursor.folded,      sequence.num_drafts};
  if (draft_depth >= 0) {
    resolved.position += draft_depth;
    resolved.num_drafts = draft_depth;
    return resolved;
  }
  cursor.length += sequence.num_rows;
  if (!resolved.is_short()) {
    resolved.fold_until = cursor.length;
  } else if (cursor.length - cursor.folded > kRingTokens) {
    resolved.fold_until = sequence.confirmed_length;
  }
  cursor.folded = resolved.fold_until;
  return resolved;
}

constexpr SlotCursor snapshot_cursor(const StepSnapshot& snapshot, const ResolvedSequence& sequence) {
  return {sequence.position + snapshot.num_rows, sequence.position + snapshot.num_rows};
}

// Takes the tokens that a sequence's sampling rows drew, takes back the drafts that they reject, and returns
// how many of them stay. Each draw is from the model's own distribution given the tokens before it, so the
// output is the same as with no drafts.
constexpr int accept_draws(const TokenId* drawn, int num_drafts, SlotCursor& cursor) {
  int num_accepted = 0;
  while (num_accepted < num_drafts && drawn[num_accepted] == cursor.drafts[num_accepted]) ++num_accepted;
  cursor.length -= num_drafts - num_accepted;
  cursor.last_sampled = drawn[num_accepted];
  return num_accepted + 1;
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
