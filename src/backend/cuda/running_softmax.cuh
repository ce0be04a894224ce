#pragma once

#include "backend/cuda/mma.cuh"

namespace qwick::cuda {

// The softmax of a warp's 16 queries over keys that come a tile at a time. A lane has two of the queries.
struct RunningSoftmax {
  float largest[2] = {-1e30F, -1e30F};  // scaled; finite, for a query that sees none of the keys
  float sums[2] = {};                   // of this lane's weights

  // Turns scores into weights, 2^(score * scale - largest), and rescales the output so far to match.
  template <int kFragments, int kOutputFragments>
  __device__ void weigh(float (&scores)[kFragments][4], float scale, float (&output)[kOutputFragments][4]) {
    float shrink[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float top = -INFINITY;
#pragma unroll
      for (const auto& four : scores) top = fmaxf(top, fmaxf(four[2 * i], four[2 * i + 1]));
      top = fmaxf(lane_max<4>(top) * scale, largest[i]);
      shrink[i] = fast_exp2(largest[i] - top);
      largest[i] = top;
      float sum = 0;
#pragma unroll
      for (auto& four : scores) {
        four[2 * i] = fast_exp2(four[2 * i] * scale - top);
        four[2 * i + 1] = fast_exp2(four[2 * i + 1] * scale - top);
        sum += four[2 * i] + four[2 * i + 1];
      }
      sums[i] = sums[i] * shrink[i] + sum;
    }
    if (__all_sync(kAllLanes, shrink[0] == 1 && shrink[1] == 1)) return;
#pragma unroll
    for (auto& four : output) {
#pragma unroll
      for (int i = 0; i < 4; ++i) four[i] *= shrink[i / 2];
    }
  }
};

}  // namespace qwick::cuda
