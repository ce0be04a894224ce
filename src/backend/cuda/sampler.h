#pragma once

// Turns logits into tokens on the card, with no sort.

#include "backend/cuda/step.h"

namespace qwick::cuda {

// The largest logit of each group of tokens is found first, so that later passes can skip most groups.
constexpr int kTokenGroup = 256;
constexpr int kMostTokenGroups = 4096;

struct Sampler {
  DeviceStep step;
  int vocab_size = 0;
  int draft_depth = -1;
  Rows<float> logits;
  Rows<float> group_largest;      // [logit row, group]; NaN where the group holds a logit that is not finite
  Rows<TokenCount> token_counts;  // [slot, token]
  float* log_sums = nullptr;      // [logit row]
  TokenId* drawn = nullptr;       // [logit row]
  // In pinned host memory. Applying a bias leaves the logit that it changed in its place.
  LogitBias* biases = nullptr;
  TokenResult* results = nullptr;

  constexpr int num_groups() const { return ceil_div(vocab_size, kTokenGroup); }
};

// `tokens` is in pinned host memory.
void reset_history(const Gpu& gpu, const Sampler& sampler, const HistoryReset& reset, const TokenId* tokens);

// These run in this order. All but draw_tokens are needed only if some row wants them.
void find_top_logprobs(const Gpu& gpu, const Sampler& sampler, int num_rows);
void apply_biases(const Gpu& gpu, const Sampler& sampler, int num_rows);
// `rows` and `words` are those of TokenMasks, in pinned host memory.
void apply_masks(const Gpu& gpu, const Sampler& sampler, const int32_t* rows, const uint32_t* words,
                 int num_masks);
void draw_tokens(const Gpu& gpu, const Sampler& sampler, int num_rows);
void accept_drafts(const Gpu& gpu, const Sampler& sampler, int num_rows);

}  // namespace qwick::cuda
