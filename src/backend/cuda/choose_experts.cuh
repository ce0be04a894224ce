#pragma once

#include "backend/cuda/kernel.cuh"
#include "checkpoint/model_config.h"

namespace qwick::cuda {

struct Choice {
  int expert = 0;
  float weight = 0;
};

// One row's router scores, spread over a warp.
class RouterScores {
 public:
  __device__ void load(const float* scores, int num_experts) {
#pragma unroll
    for (int i = 0; i < kMostPerLane; ++i) {
      const int expert = i * kWarpSize + lane_index();
      if (expert < num_experts) scores_[i] = __ldcg(scores + expert);
    }
    shared_score_ = __ldcg(scores + num_experts);
  }

  // Lane i < num_chosen gets the i-th best expert, and lane num_chosen the shared one, numbered num_experts.
  __device__ Choice choose(const FeedForwardShape& shape) const {
    return shape.num_experts <= kMaxExperts / 2 ? choose_among<kMostPerLane / 2>(shape)
                                                : choose_among<kMostPerLane>(shape);
  }

 private:
  static constexpr int kMostPerLane = kMaxExperts / kWarpSize;

  template <int kPerLane>
  __device__ Choice choose_among(const FeedForwardShape& shape) const {
    const int lane = lane_index();
    uint32_t keys[kPerLane];  // 0 for an expert that is taken or absent, so that even NaN picks a real one
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = i * kWarpSize + lane < shape.num_experts ? max(sort_key(scores_[i]), 1U) : 0;
    }
    int expert = shape.num_experts;
    float score = -INFINITY;
    for (int rank = 0; rank < shape.num_chosen; ++rank) {
      uint32_t own_best = keys[0];
      int own_expert = lane;
#pragma unroll
      for (int i = 1; i < kPerLane; ++i) {
        if (keys[i] > own_best) own_expert = i * kWarpSize + lane;
        own_best = max(own_best, keys[i]);
      }
      const uint32_t best = __reduce_max_sync(kAllLanes, own_best);
      const int winner = __reduce_min_sync(kAllLanes, own_best == best ? own_expert : kMaxExperts);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        if (winner == i * kWarpSize + lane) keys[i] = 0;
      }
      if (lane == rank) {
        expert = winner;
        score = from_sort_key(best);
      }
    }
    const float odds = fast_exp2((score - __shfl_sync(kAllLanes, score, 0)) * kLog2E);
    const float total = lane_sum<kMaxChosenExperts + 1>(odds);
    return {expert, lane < shape.num_chosen ? __fdividef(odds, total) : sigmoid(shared_score_)};
  }

  float scores_[kMostPerLane];
  float shared_score_;
};

}  // namespace qwick::cuda
