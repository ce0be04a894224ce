#pragma once

// The steps of the delta rule that its recurrent and chunked forms share. A warp holds a head, four values a
// lane.

#include "backend/cuda/delta_rule.h"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/operand.cuh"

namespace qwick::cuda {

class Convolution {
 public:
  Convolution() = default;
  __device__ explicit Convolution(const float* taps) {
#pragma unroll
    for (int i = 0; i < 4; ++i) taps_[i] = load_as<float4>(taps + i * kConvTaps);
  }

  // Takes in a token from before the first one wanted.
  __device__ void remember(uint2 bits) {
    earlier_[0] = earlier_[1];
    earlier_[1] = earlier_[2];
    earlier_[2] = unpack_bf16(bits);
  }

  __device__ float4 apply(uint2 bits) {
    const float4 now = unpack_bf16(bits);
    const float4 sums{dot(taps_[0], {earlier_[0].x, earlier_[1].x, earlier_[2].x, now.x}),
                      dot(taps_[1], {earlier_[0].y, earlier_[1].y, earlier_[2].y, now.y}),
                      dot(taps_[2], {earlier_[0].z, earlier_[1].z, earlier_[2].z, now.z}),
                      dot(taps_[3], {earlier_[0].w, earlier_[1].w, earlier_[2].w, now.w})};
    remember(bits);
    return silu(sums);
  }

 private:
  float4 taps_[4];  // of each channel
  float4 earlier_[kConvTaps - 1] = {};
};

// The convolution's input for a token of the sequence, which may be negative to reach earlier steps.
__device__ inline uint2 conv_input(const DeltaRule& rule, const ResolvedSequence& sequence, int token,
                                   int channel) {
  if (token >= sequence.num_rows || sequence.position + token < 0) return {};
  return load_as<uint2>(channel + (token >= 0 ? rule.projected[sequence.first_row + token]
                                              : rule.conv_input(sequence.slot, sequence.position + token)));
}

constexpr float kQueryScale = 0.088388348F;  // 1 / sqrt(kDeltaHeadSize)

__device__ inline float4 to_length(float4 head, float length) {
  return head * (rsqrtf(lane_sum(dot(head, head)) + 1e-6F) * length);
}

struct Gates {
  float beta = 0;
  float log_decay = 0;
};

class GateWeights {
 public:
  __device__ GateWeights(const DeltaRule& rule, int head)
      : head_(head), decay_rate_(rule.decay_rate[head]), dt_bias_(rule.dt_bias[head]) {}

  __device__ Gates apply(const DeltaRule& rule, int row) const {
    const float b = bf16_to_float(rule.projected[row][rule.shape.b_offset() + head_]);
    const float a = bf16_to_float(rule.projected[row][rule.shape.a_offset() + head_]) + dt_bias_;
    return {sigmoid(b), decay_rate_ * (a > 20 ? a : log1pf(expf(a)))};
  }

 private:
  int head_;
  float decay_rate_;
  float dt_bias_;
};

__device__ inline float4 gated_norm(float4 head, float4 gain, uint2 z, float epsilon) {
  return head * rsqrtf(lane_sum(dot(head, head)) / kDeltaHeadSize + epsilon) * gain * silu(unpack_bf16(z));
}

}  // namespace qwick::cuda
