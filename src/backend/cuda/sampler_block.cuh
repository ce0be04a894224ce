#pragma once

// Reductions over the one large block that handles a row of logits.

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/sampler.h"

namespace qwick::cuda {

constexpr int kRowThreads = 1024;
constexpr int kRowWarps = kRowThreads / kWarpSize;
constexpr int kLaneTokens = kTokenGroup / kWarpSize;

// A token with a score. The greater has the greater score, or the lower id; 0 is less than any.
using Ranked = uint64_t;

__device__ inline Ranked rank(float score, int token) {
  return Ranked{sort_key(score)} << 32 | ~uint32_t(token);
}
__device__ inline int token_of(Ranked ranked) { return ~static_cast<uint32_t>(ranked); }
__device__ inline float score_of(Ranked ranked) { return from_sort_key(ranked >> 32); }

__device__ inline Ranked warp_best(Ranked own) {
  const uint32_t high = __reduce_max_sync(kAllLanes, static_cast<uint32_t>(own >> 32));
  const uint32_t low = __reduce_max_sync(kAllLanes, own >> 32 == high ? static_cast<uint32_t>(own) : 0);
  return Ranked{high} << 32 | low;
}

__device__ inline Ranked block_best(Ranked own) {
  return reduce_block(own, [](Ranked value) { return warp_best(value); });
}

// A lane's share of a group: tokens first_token(group) and on. Rows are padded, so whole loads stay inside
// them.
__device__ inline int first_token(int group) { return group * kTokenGroup + lane_index() * kLaneTokens; }

template <typename T>
__device__ void load_lane_tokens(const T* row, int group, int vocab_size, T (&values)[kLaneTokens]) {
  if (first_token(group) >= vocab_size) return;
  const uint4 halves[2] = {load_as<uint4>(row + first_token(group)),
                           load_as<uint4>(row + first_token(group) + 4)};
  memcpy(values, halves, sizeof(halves));
}

}  // namespace qwick::cuda
