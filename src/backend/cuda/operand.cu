#include "backend/cuda/operand.cuh"
#include "backend/cuda/routing.h"

namespace qwick::cuda {
namespace {

constexpr int kPasses = 4;  // loads that a thread has in flight
constexpr int kWarpColumns = kPasses * kFp8Block;

// Lane i of each warp holds the row's pair i. A batch of their results is loaded at once.
template <int kOwnPasses>
__device__ void add_results(const ExpertResults& results, int first_column, int width,
                            float4 (&values)[kOwnPasses]) {
  constexpr int kBatch = kOwnPasses == 1 ? 9 : 3;
  const int num_pairs = results.routing.pairs.stride;
  const RoutedPair own = results.routing.pairs[blockIdx.x][min(lane_index(), num_pairs - 1)];
  for (int first = 0; first < num_pairs; first += kBatch) {
    uint2 parts[kBatch][kOwnPasses] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const Bf16* source = results.values[__shfl_sync(kAllLanes, own.place, first + i)] + first_column;
#pragma unroll
      for (int pass = 0; pass < kOwnPasses; ++pass) {
        if (first + i < num_pairs && first_column + pass * kFp8Block < width)
          parts[i][pass] = __ldcs(reinterpret_cast<const uint2*>(source + pass * kFp8Block));
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = __shfl_sync(kAllLanes, own.weight, first + i);
#pragma unroll
      for (int pass = 0; pass < kOwnPasses; ++pass)
        values[pass] = values[pass] + unpack_bf16(parts[i][pass]) * weight;
    }
  }
}

// A block for each row, with as many warps as the row needs.
template <int kOwnPasses, bool kHasResults>
__global__ void __launch_bounds__(1024) norm_kernel(ExpertResults results, NormedRows in, Operands out) {
  release_successor();
  const int first_column = warp_index() * kOwnPasses * kFp8Block + 4 * lane_index();
  auto* source = const_cast<float*>(in.row(blockIdx.x));
  const bool adds = kHasResults && blockIdx.x < results.counts->rows;
  const auto for_each_pass = [&](auto visit) {
#pragma unroll
    for (int pass = 0; pass < kOwnPasses; ++pass) {
      if (first_column + pass * kFp8Block < in.width) visit(pass, first_column + pass * kFp8Block);
    }
  };
  float4 gains[kOwnPasses] = {};
  float4 values[kOwnPasses] = {};
  if (in.gain != nullptr)
    for_each_pass([&](int pass, int column) { gains[pass] = load_as<float4>(in.gain + column); });
  wait_for_predecessor();
  for_each_pass([&](int pass, int column) { values[pass] = load_as<float4>(source + column); });
  if (adds) {
    add_results(results, first_column, in.width, values);
    for_each_pass([&](int pass, int column) { store_as(source + column, values[pass]); });
    for (int expert = threadIdx.x; blockIdx.x == 0 && expert < kMaxExperts; expert += blockDim.x)
      results.routing.expert_counts[expert * kExpertCountStride] = 0;
  }
  if (in.gain == nullptr) return;
  float squares = 0;
  for_each_pass([&](int pass, int) { squares += dot(values[pass], values[pass]); });
  const float factor = rsqrtf(block_sum(squares) / in.width + in.epsilon);
#pragma unroll
  for (int pass = 0; pass < kOwnPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column - 4 * lane_index() >= in.width) break;
    write_operands(out, blockIdx.x, column, values[pass] * factor * gains[pass], column < in.width);
  }
}

template <bool kHasResults>
void norm_rows(const Gpu& gpu, const ExpertResults& results, const NormedRows& in, const Operands& out) {
  const dim3 grid(in.num_rows);
  // Few rows are quickest with many threads each.
  if (in.num_rows <= 4 * gpu.num_sms && in.width <= kMostNormedWidth / kPasses) {
    launch<norm_kernel<1, kHasResults>>(gpu, {grid, ceil_div(in.width, kFp8Block) * kWarpSize}, results, in,
                                        out);
  } else {
    launch<norm_kernel<kPasses, kHasResults>>(gpu, {grid, ceil_div(in.width, kWarpColumns) * kWarpSize},
                                              results, in, out);
  }
}

constexpr int kConvertWarps = 8;

__global__ void convert_kernel(Rows<Bf16> in, int width, Operands out) {
  release_successor();
  wait_for_predecessor();
  const int first_column = (blockIdx.y * kConvertWarps + warp_index()) * kWarpColumns + 4 * lane_index();
  uint2 values[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column < width) values[pass] = load_as<uint2>(in[blockIdx.x] + column);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column - 4 * lane_index() >= width) break;
    write_operands(out, blockIdx.x, column, unpack_bf16(values[pass]), column < width);
  }
}

}  // namespace

void make_operands(const Gpu& gpu, const NormedRows& in, const Operands& out) {
  norm_rows<false>(gpu, {}, in, out);
}

void make_operands(const Gpu& gpu, const ExpertResults& results, const NormedRows& in, const Operands& out) {
  norm_rows<true>(gpu, results, in, out);
}

void make_operands(const Gpu& gpu, Rows<Bf16> in, int num_rows, int width, const Operands& out) {
  const dim3 grid(num_rows, ceil_div(width, kConvertWarps * kWarpColumns));
  launch<convert_kernel>(gpu, {grid, kConvertWarps * kWarpSize}, in, width, out);
}

}  // namespace qwick::cuda
