#include "backend/cuda/operand.cuh"

namespace qwick::cuda {
namespace {

constexpr int kPasses = 4;  // loads that a thread has in flight
constexpr int kWarpColumns = kPasses * kFp8Block;

// A block for each row, with as many warps as the row needs.
__global__ void __launch_bounds__(1024) norm_kernel(NormedRows in, Operands out) {
  release_successor();
  const int first_column = warp_index() * kWarpColumns + 4 * lane_index();
  const float* source = in.row(blockIdx.x);
  float4 gains[kPasses] = {};
  float4 values[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column < in.width) gains[pass] = load_as<float4>(in.gain + column);
  }
  wait_for_predecessor();
  float squares = 0;
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column < in.width) values[pass] = load_as<float4>(source + column);
  }
#pragma unroll
  for (const float4 four : values) squares += dot(four, four);
  const float factor = rsqrtf(block_sum(squares) / in.width + in.epsilon);
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_column + pass * kFp8Block;
    if (column - 4 * lane_index() >= in.width) break;
    write_operands(out, blockIdx.x, column, values[pass] * factor * gains[pass], column < in.width);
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
  launch<norm_kernel>(gpu, {dim3(in.num_rows), ceil_div(in.width, kWarpColumns) * kWarpSize}, in, out);
}

void make_operands(const Gpu& gpu, Rows<Bf16> in, int num_rows, int width, const Operands& out) {
  const dim3 grid(num_rows, ceil_div(width, kConvertWarps * kWarpColumns));
  launch<convert_kernel>(gpu, {grid, kConvertWarps * kWarpSize}, in, width, out);
}

}  // namespace qwick::cuda
