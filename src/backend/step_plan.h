#pragma once

// What the host tells a back end about one step, and what comes back. A step is a ragged batch: each sequence
// brings one or more rows (tokens). The plan holds no pointers, so it can be copied to a device or a rank.

#include <vector>

#include "base/numbers.h"

namespace qwick {

constexpr int kPageTokens = 64;
constexpr int kMaxTopLogprobs = 20;

constexpr int kMaxDrafts = 7;
constexpr int kMaxStepSnapshots = 16;

// In StepPlan::tokens: tokens that the device drew for this slot, and that the host may not have seen yet.
constexpr TokenId kLastSampled = -1;
constexpr TokenId drafted_token(int depth) { return -2 - depth; }

// In StepSequence::start_length: go on from where the slot stands.
constexpr int32_t kContinue = -1;

struct StepSequence {
  int32_t slot = 0;  // names the sequence's cursor, page table, recurrent state and penalty counts
  int32_t first_row = 0;
  int32_t num_rows = 0;
  // The position of the first row. At 0 the slot's old contents are void. Otherwise the slot is taken back to
  // this length, which must lie between the last confirmed_length that it was given and its length. A model
  // with no recurrent state and no MTP layer can start anywhere, in any slot.
  int32_t start_length = kContinue;
  // Tokens before this step that will never be taken back. Only they may be folded into the recurrent state.
  // It trails the length by kMaxShortRows at most. A sequence with more rows than that confirms all of
  // itself.
  int32_t confirmed_length = 0;
  int32_t max_length = 0;  // the host's upper bound on the length after this step; pages cover it
  // Its last rows are guesses. They and the row before them all sample, and a guess stays only if the row
  // before it stays and drew that token. Only a short sequence has any.
  int32_t num_drafts = 0;
};

// Leaves in `slot` what a long sequence's own would hold if the step ended after `num_rows` of its rows. The
// slot is no other sequence's in this step, and gets no page table. For a short sequence, copy its slot
// afterwards.
struct StepSnapshot {
  int32_t sequence = 0;
  int32_t num_rows = 0;
  int32_t slot = 0;
};

// Copies a slot's recurrent state, hidden states and cursor, or a page's keys and values, of all layers. The
// host's slots and pages have numbers of their own; each takes memory when it is first written.
struct Transfer {
  enum Kind : int32_t { kSlot, kPage };
  enum Route : int32_t { kOnDevice, kToHost, kFromHost };

  Kind kind = kSlot;
  Route route = kOnDevice;
  int32_t from = 0;
  int32_t to = 0;
};

// From this step on, positions [index * kPageTokens, (index + 1) * kPageTokens) of `slot` lie in `page`.
struct PageAssignment {
  int32_t slot = 0;
  int32_t index = 0;
  int32_t page = 0;
};

// Applied in this order: logit bias, repetition penalty (on prompt and output tokens), frequency and presence
// penalties (on output tokens), temperature, min-p, top-k, top-p. Tokens that tie with the last one kept
// stay.
struct Sampling {
  float temperature = 1;  // 0 takes the largest logit, and the lowest id among equals
  int32_t top_k = 0;      // 0 for no limit
  float top_p = 1;
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  uint64_t seed = 0;

  constexpr bool has_penalties() const {
    return presence_penalty != 0 || frequency_penalty != 0 || repetition_penalty != 1;
  }
};

struct LogitBias {
  TokenId token = 0;  // at most once for a row
  float bias = 0;
};

// In LogitRow::target: draw a token. If it stays, it becomes the slot's last sampled one, and is counted if
// there are penalties. Penalties count the drafts before a row as output.
constexpr TokenId kSample = -1;

// A row whose logits are wanted. A sequence samples from its last num_drafts + 1 rows, or not at all.
struct LogitRow {
  int32_t row = 0;
  TokenId target = kSample;       // or a token to score
  int32_t num_top_logprobs = -1;  // -1: not even the token's own log-probability is wanted
  int32_t first_bias = 0;         // into StepPlan::biases
  int32_t num_biases = 0;         // no two rows share an entry
  Sampling sampling;
};

// Replaces a slot's penalty counts. A sequence with penalties needs one before it first samples.
struct HistoryReset {
  int32_t slot = 0;
  int32_t first_token = 0;  // into StepPlan::history_tokens: the prompt's tokens, then the output's so far
  int32_t num_prompt_tokens = 0;
  int32_t num_output_tokens = 0;
};

// With pictures a token has three positions, in time, down and across. Each is the row's position in the
// cache plus its shift, and RoPE's pair i turns by that of axis i % 3.
struct RopeShift {
  int32_t axes[3] = {};
};

struct StepPlan {
  // From 0 on, the step runs the MTP layer to guess each sequence's draft of this number. A sequence then has
  // one row, that many places past its length, which does not change; the row samples
  // drafted_token(draft_depth).
  int32_t draft_depth = -1;
  std::vector<Transfer> transfers;      // made in this order, before anything else
  std::vector<StepSequence> sequences;  // in the order of their rows, each slot at most once
  std::vector<TokenId> tokens;          // one for each row
  std::vector<RopeShift> rope_shifts;   // one for each row, or none if all are zero
  // Rows, in order, that bring their own embedding. It replaces the token's, in the MTP layer's pairs too.
  std::vector<int32_t> embedded_rows;
  std::vector<uint16_t> embeddings;  // [embedded_rows.size(), hidden] in BF16
  std::vector<PageAssignment> pages;
  std::vector<StepSnapshot> snapshots;  // in the order of their rows, no two at the same one
  std::vector<LogitRow> logit_rows;     // in the order of their rows
  std::vector<LogitBias> biases;
  std::vector<HistoryReset> history_resets;
  std::vector<TokenId> history_tokens;
};

// Limits the draws of some logit rows. Each mask has a bit for each token, 32 a word from the lowest, and
// allows at least one.
struct TokenMasks {
  std::vector<int32_t> logit_rows;  // indexes into StepPlan::logit_rows
  std::vector<uint32_t> words;      // [logit_rows.size(), ceil(vocab_size / 32)]
};

// Log-probabilities are the model's own, before masks, bias, penalties and temperature.
struct TokenResult {
  TokenId token = 0;      // always a valid id
  int32_t is_finite = 1;  // 0: the logits held a NaN or an infinity, and the rest means nothing
  int32_t stays = 1;      // 0: the row followed a draft that was rejected
  float logprob = 0;
  TokenId top_tokens[kMaxTopLogprobs] = {};  // the likeliest first
  float top_logprobs[kMaxTopLogprobs] = {};
};

}  // namespace qwick
