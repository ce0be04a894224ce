// After the chunked scan: the gated norm, and keeping each sequence's last inputs for the convolution.

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kHeadsAtOnce = 4;

__global__ void __launch_bounds__(kWarps* kWarpSize) finish_kernel(const __grid_constant__ DeltaRule rule) {
  release_successor();
  const int row = blockIdx.x;
  const ResolvedRow resolved = rule.step.rows[row];
  const ResolvedSequence sequence = rule.step.sequences[resolved.sequence];
  const float4 gain = load_as<float4>(rule.norm_gain + 4 * lane_index());
  wait_for_predecessor();
  if (sequence.is_short()) return;

  const int num_heads = rule.shape.num_value_heads;
  const Bf16* out = rule.out[row] + 4 * lane_index();
  const Bf16* z = rule.projected[row] + rule.shape.z_offset() + 4 * lane_index();
  for (int first = warp_index() * kHeadsAtOnce; first < num_heads; first += kWarps * kHeadsAtOnce) {
    uint2 heads[kHeadsAtOnce];
    uint2 gates[kHeadsAtOnce];
#pragma unroll
    for (int i = 0; i < kHeadsAtOnce; ++i) {
      const int column = min(first + i, num_heads - 1) * kDeltaHeadSize;
      heads[i] = load_as<uint2>(out + column);
      gates[i] = load_as<uint2>(z + column);
    }
#pragma unroll
    for (int i = 0; i < kHeadsAtOnce; ++i) {
      const float4 normed = gated_norm(unpack_bf16(heads[i]), gain, gates[i], rule.epsilon);
      if (first + i < num_heads)
        write_operands(rule.result, row, (first + i) * kDeltaHeadSize + 4 * lane_index(), normed);
    }
  }

  if (row < sequence.first_row + sequence.num_rows - (kConvTaps - 1)) return;
  Bf16* kept = rule.conv_input(sequence.slot, resolved.position);
  for (int channel = 8 * threadIdx.x; channel < rule.shape.conv_width(); channel += 8 * blockDim.x) {
    store_as(kept + channel, load_as<uint4>(rule.projected[row] + channel));
  }
}

}  // namespace

void finish_long_rows(const Gpu& gpu, const DeltaRule& rule, int num_rows) {
  launch<finish_kernel>(gpu, {dim3(num_rows), kWarps * kWarpSize}, rule);
}

}  // namespace qwick::cuda
