#pragma once

// One rank's share of a decoder: some of the heads, of the feed-forward columns or the experts, and of the
// head's rows. The embedding, the routers, the norms and the MTP layer's input are on every rank.

#include "checkpoint/model_config.h"
#include "checkpoint/model_tensors.h"

namespace qwick {

// A smaller decoder, whose matrices are views of the same files. No rank's is larger than that of rank 0.
struct ModelSlice {
  ModelConfig config;
  ModelTensors tensors;
};

// Experts are cut by columns, unless that would split their blocks or `keeps_experts_whole` is set. Throws an
// Error that says what cannot be shared among so many ranks.
ModelSlice slice_model(const ModelConfig& config, const ModelTensors& tensors, Rank rank,
                       bool keeps_experts_whole = false);

}  // namespace qwick
