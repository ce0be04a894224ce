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
  float4 own_scores[kPerLane / 4];  // rows are padded to a multiple of four
#pragma unroll
  for (int i = 0; i < kPerLane / 4; ++i) {
    own_scores[i] =
        __ldcg(reinterpret_cast<const float4*>(scores) + min(lane * kPerLane / 4 + i, shape.num_experts / 4));
  }
  uint32_t keys[kPerLane];  // 0 for an expert that is taken or absent, so that even NaN picks a real one
  memcpy(keys, own_scores, sizeof(keys));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = lane * kPerLane + i < shape.num_experts ? max(sort_key(__uint_as_float(keys[i])), 1U) : 0;
  }
  // Each lane offers its best. Among equals the lowest lane wins, which holds the lowest experts.
  const auto take_best = [&](uint32_t& best, int& place) {
    best = 0;
#pragma unroll
    for (const uint32_t own : keys) best = max(best, own);
#pragma unroll
    for (int i = kPerLane - 1; i >= 0; --i) place = keys[i] == best ? i : place;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) keys[i] = i == place ? 0 : keys[i];
  };
  uint32_t offered = 0;
  int offered_place = 0;
  take_best(offered, offered_place);
  int expert = shape.num_experts;
  uint32_t key = sort_key(-INFINITY);
#pragma unroll 1
  for (int rank = 0; rank < shape.num_chosen; ++rank) {
    const uint32_t best = __reduce_max_sync(kAllLanes, offered);
    const unsigned holders = __ballot_sync(kAllLanes, offered == best);
    const int winner = __shfl_sync(kAllLanes, lane * kPerLane + offered_place, __ffs(holders) - 1);
    expert = lane == rank ? winner : expert;
    key = lane == rank ? best : key;
    if ((holders & -holders) == 1U << lane) take_best(offered, offered_place);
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

constexpr int kNotHeld = kMaxExperts + 1;

// Numbers a lane's routed expert among those that this rank holds. What another rank adds gets no weight.
__device__ inline Choice as_held(Choice choice, const FeedForwardShape& shape) {
  if (lane_index() >= shape.num_chosen)
    return {choice.expert, shape.adds_shared_expert() ? choice.weight : 0};
  return shape.holds(choice.expert) ? Choice{choice.expert - shape.held.first, choice.weight}
                                    : Choice{kNotHeld};
}

}  // namespace qwick::cuda
