#pragma once

#include "backend/cuda/kernel.cuh"
#include "checkpoint/model_config.h"

namespace qwick::cuda {

struct Choice {
  int expert = 0;
  float weight = 0;
};

template <int kPerLane>
__device__ Choice choose_among(const float* scores, const FeedForwardShape& shape) {
  const int lane = lane_index();
  const float shared_score = __ldcg(scores + shape.num_experts);
  float own_scores[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i)
    own_scores[i] = __ldcg(scores + min(i * kWarpSize + lane, shape.num_experts));
  uint32_t keys[kPerLane];  // 0 for an expert that is taken or absent, so that even NaN picks a real one
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = i * kWarpSize + lane < shape.num_experts ? max(sort_key(own_scores[i]), 1U) : 0;
  }
  int expert = shape.num_experts;
  uint32_t key = sort_key(-INFINITY);
#pragma unroll 1
  for (int rank = 0; rank < shape.num_chosen; ++rank) {
    uint32_t own_best = 0;
#pragma unroll
    for (const uint32_t own : keys) own_best = max(own_best, own);
    const uint32_t best = __reduce_max_sync(kAllLanes, own_best);
    int place = 0;
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) place = keys[i] == own_best ? i : place;
    const int own_expert = place * kWarpSize + lane;
    const int winner = __reduce_min_sync(kAllLanes, own_best == best ? own_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = winner - lane == i * kWarpSize ? 0 : keys[i];
    expert = lane == rank ? winner : expert;
    key = lane == rank ? best : key;
  }
  const float score = from_sort_key(key);
  const float odds = fast_exp2((score - __shfl_sync(kAllLanes, score, 0)) * kLog2E);
  const float total = lane_sum<kMaxChosenExperts + 1>(odds);
  return {expert, lane < shape.num_chosen ? __fdividef(odds, total) : sigmoid(shared_score)};
}

// A warp takes one row's router scores. Lane i < num_chosen gets the i-th best expert, and lane num_chosen
// the shared one, numbered num_experts.
__device__ inline Choice choose_experts(const float* scores, const FeedForwardShape& shape) {
  constexpr int kMostPerLane = kMaxExperts / kWarpSize;
  return shape.num_experts <= kMaxExperts / 2 ? choose_among<kMostPerLane / 2>(scores, shape)
                                              : choose_among<kMostPerLane>(scores, shape);
}

}  // namespace qwick::cuda
