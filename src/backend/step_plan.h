#pragma once

// What the host tells a back end about one step, and what comes back. A step is a ragged batch: each sequence
// brings one or more rows (tokens). The plan holds no pointers, so it can be copied to a device or a rank.

#include <vector>

#include "base/numbers.h"

namespace qwick {

constexpr int kPageTokens = 64;
constexpr int kMaxTopLogprobs = 20;

// In StepPlan::tokens: the token last sampled for this slot, which the host may not have seen yet.
constexpr TokenId kLastSampled = -1;

struct StepSequence {
  int32_t slot = 0;  // names the sequence's cursor, page table, recurrent state and penalty counts
  int32_t first_row = 0;
  int32_t num_rows = 0;
  int32_t starts = 0;  // 1: the slot's old contents are void, and the first row is position 0
  // Tokens before this step that will never be taken back. Only they may be folded into the recurrent state.
  // It trails the length by kMaxShortRows at most, and not at all for a sequence with more rows than that.
  int32_t confirmed_length = 0;
  int32_t max_length = 0;  // the host's upper bound on the length after this step; pages cover it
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

// In LogitRow::target: draw a token, make it the slot's last sampled one, and count it if there are
// penalties.
constexpr TokenId kSample = -1;

// A row whose logits are wanted. A sequence samples from its last row only.
struct LogitRow {
  int32_t row = 0;
  TokenId target = kSample;       // or a token to score
  int32_t num_top_logprobs = -1;  // -1: not even the token's own log-probability is wanted
  int32_t first_bias = 0;         // into StepPlan::biases
  int32_t num_biases = 0;
  Sampling sampling;
};

// Replaces a slot's penalty counts. A sequence with penalties needs one before it first samples.
struct HistoryReset {
  int32_t slot = 0;
  int32_t first_token = 0;  // into StepPlan::history_tokens: the prompt's tokens, then the output's so far
  int32_t num_prompt_tokens = 0;
  int32_t num_output_tokens = 0;
};

struct StepPlan {
  std::vector<StepSequence> sequences;  // in the order of their rows, each slot at most once
  std::vector<TokenId> tokens;          // one for each row
  std::vector<PageAssignment> pages;
  std::vector<LogitRow> logit_rows;  // in the order of their rows
  std::vector<LogitBias> biases;
  std::vector<HistoryReset> history_resets;
  std::vector<TokenId> history_tokens;
};

// Log-probabilities are the model's own, before bias, penalties and temperature.
struct TokenResult {
  TokenId token = 0;      // always a valid id
  int32_t is_finite = 1;  // 0: the logits held a NaN or an infinity, and the rest means nothing
  float logprob = 0;
  TokenId top_tokens[kMaxTopLogprobs] = {};  // the likeliest first
  float top_logprobs[kMaxTopLogprobs] = {};
};

}  // namespace qwick
