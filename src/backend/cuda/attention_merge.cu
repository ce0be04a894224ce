#include "backend/cuda/attention.h"
#include "backend/cuda/kernel.cuh"

namespace qwick::cuda {
namespace {

constexpr int kThreads = 128;

// A block merges some columns of one row, and reads kWays splits side by side. Each way keeps its own running
// softmax over its splits.
template <int kWays>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ Attention attention) {
  constexpr int kColumnLanes = kThreads / kWays;
  constexpr int kBatch = 8;

  const bool has_row = blockIdx.x < attention.step.counts->split_rows;
  const SplitRow split = has_row ? attention.step.split_rows[blockIdx.x] : SplitRow{};
  release_successor();
  if (has_row || blockIdx.x == 0) wait_for_predecessor();
  if (!has_row) return;

  const AttentionShape& shape = attention.shape;
  const int own_column = 4 * (blockIdx.y * kColumnLanes + threadIdx.x % kColumnLanes);
  if (kWays == 1 && own_column >= shape.output_width()) return;
  const int head = own_column / shape.head_size;
  const int column = own_column % shape.head_size;
  const int way = threadIdx.x / kColumnLanes;
  const Bf16* gate = attention.projected[split.row] + head * shape.query_stride() + shape.head_size + column;
  const uint2 gates = shape.has_gate ? load_as<uint2>(gate) : uint2{};

  float4 output{};
  float largest = -1e30F;
  float total = 0;
  const auto add = [&](float log_sum, float weight, float4 part) {
    const float new_largest = fmaxf(largest, log_sum);
    const float shrink = fast_exp2(largest - new_largest);
    const float share = fast_exp2(log_sum - new_largest);
    output = output * shrink + part * share;
    total = total * shrink + weight * share;
    largest = new_largest;
  };
  for (int first = way; first < split.num_splits; first += kBatch * kWays) {
    float log_sums[kBatch];
    float4 parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWays >= split.num_splits) continue;
      const int at =
          (split.first_partial + (first + i * kWays) * split.partial_stride) * shape.num_heads + head;
      log_sums[i] = attention.partials.log_sums[at];
      parts[i] = load_as<float4>(attention.partials.outputs + at * shape.head_size + column);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWays < split.num_splits) add(log_sums[i], 1, parts[i]);
    }
  }
  if constexpr (kWays > 1) {
    __shared__ float4 outputs[kWays][kColumnLanes];
    __shared__ float2 weights[kWays];  // the largest log-sum, and the total weight relative to it
    outputs[way][threadIdx.x % kColumnLanes] = output;
    if (threadIdx.x % kColumnLanes == 0) weights[way] = {largest, total};
    __syncthreads();
    if (way != 0) return;
#pragma unroll
    for (int other = 1; other < kWays; ++other)
      add(weights[other].x, weights[other].y, outputs[other][threadIdx.x]);
  }
  output = output * (total == 0 ? 0 : 1 / total);
  if (shape.has_gate) {
    const float4 opening = unpack_bf16(gates);
    output = output * float4{sigmoid(opening.x), sigmoid(opening.y), sigmoid(opening.z), sigmoid(opening.w)};
  }
  store_as(attention.out[split.row] + head * shape.head_size + column, pack_bf16(output));
}

}  // namespace

void merge_split_rows(const Gpu& gpu, const Attention& attention, int num_split_rows) {
  // Where many rows may be split, each usually has few splits.
  const auto grid = [&](int ways) {
    return dim3(num_split_rows, ceil_div(attention.shape.output_width(), 4 * kThreads / ways));
  };
  num_split_rows < 16 ? launch<merge_kernel<8>>(gpu, {grid(8), kThreads}, attention)
                      : launch<merge_kernel<1>>(gpu, {grid(1), kThreads}, attention);
}

}  // namespace qwick::cuda
