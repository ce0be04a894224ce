#include "backend/cuda/kernel.cuh"
#include "backend/cuda/vision_rows.h"

namespace qwick::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;

// Products go through their rows in order. Going backwards between two finds the last one's results in L2,
// and leaves there what the next reads first.
__device__ int backward_block() { return gridDim.x - 1 - blockIdx.x; }

// A block for each patch, and a thread for each of its pixels.
__global__ void __launch_bounds__(kPatchSide* kPatchSide)
    cut_kernel(VisionShape shape, PatchGrid grid, int first_patch, GroupFrames pixels, const float* positions,
               Rows<Bf16> values, Rows<float> residual) {
  release_successor();
  wait_for_predecessor();
  const PatchPlace place = grid.place(first_patch + blockIdx.x);
  const size_t pixel = (place.row * kPatchSide + threadIdx.x / kPatchSide) * grid.line_bytes() +
                       3 * (place.column * kPatchSide + threadIdx.x % kPatchSide);
#pragma unroll
  for (int plane = 0; plane < 3 * kPatchFrames; ++plane) {
    const int channel = plane / kPatchFrames;
    const float level = pixels.frames[plane % kPatchFrames][pixel + channel];
    values[blockIdx.x][plane * kPatchSide * kPatchSide + threadIdx.x] =
        to_bf16(level * shape.pixel_scales[channel] + shape.pixel_offsets[channel]);
  }
  const TableTaps down = table_taps(place.row, grid.rows, shape.table_side);
  const TableTaps across = table_taps(place.column, grid.columns, shape.table_side);
  for (int column = 4 * threadIdx.x; column < shape.width; column += 4 * blockDim.x) {
    const auto along = [&](int table_row) {
      const float* line = positions + table_row * shape.table_side * shape.width + column;
      return load_as<float4>(line + across.low * shape.width) * (1 - across.high_weight) +
             load_as<float4>(line + across.high * shape.width) * across.high_weight;
    };
    store_as(residual[blockIdx.x] + column,
             along(down.low) * (1 - down.high_weight) + along(down.high) * down.high_weight);
  }
}

// A warp for each row, which it holds in registers.
__global__ void __launch_bounds__(kThreads)
    layer_norm_kernel(Rows<float> in, int num_rows, const float* gain, const float* bias, Rows<Bf16> out) {
  constexpr int kPassColumns = 4 * kWarpSize;
  release_successor();
  if (const int column = threadIdx.x * kWarpSize; blockIdx.x == 0 && column < in.stride) {
    prefetch_to_l2(gain + column);
    prefetch_to_l2(bias + column);
  }
  wait_for_predecessor();
  const int row = backward_block() * kWarps + warp_index();
  if (row >= num_rows) return;
  const int width = in.stride;
  float4 values[kMostVisionWidth / kPassColumns];
  const auto for_each_four = [&](auto visit) {
#pragma unroll
    for (int pass = 0; pass < kMostVisionWidth / kPassColumns; ++pass) {
      if (const int column = pass * kPassColumns + 4 * lane_index(); column < width)
        visit(values[pass], column);
    }
  };
  for_each_four([&](float4& four, int column) { four = load_as<float4>(in[row] + column); });
  float sum = 0;
  for_each_four([&](float4 four, int) { sum += four.x + four.y + four.z + four.w; });
  const float mean = lane_sum(sum) / width;
  float squares = 0;
  for_each_four([&](float4& four, int) {
    four = four + float4{-mean, -mean, -mean, -mean};
    squares += dot(four, four);
  });
  const float factor = rsqrtf(lane_sum(squares) / width + kVisionNormEpsilon);
  for_each_four([&](float4 four, int column) {
    const auto own = [&](const float* weights) {
      return __ldg(reinterpret_cast<const float4*>(weights + column));
    };
    store_as(out[row] + column, pack_bf16(four * factor * own(gain) + own(bias)));
  });
}

constexpr int kHeadsAtOnce = 4;

// A block takes one row of cells of the queries, the keys or the values. A thread takes one row of a cell in
// each of some heads, and there are as many threads as angles.
template <int kHeadSize>
__global__ void __launch_bounds__(kHeadsAtOnce* kHeadSize)
    pack_kernel(PatchGrid grid, PatchRange range, Rows<Bf16> projected, PatchHeads heads) {
  constexpr int kPairs = kHeadSize / 2;
  constexpr int kAxisPairs = kPairs / 2;
  __shared__ float2 turns[kPairs][kCellSide];
  release_successor();
  const bool is_turned = blockIdx.y < 2;
  const int own_row = threadIdx.x % kCellSide;
  const int patch = (range.first / kCellSide + backward_block()) * kCellSide + own_row;
  if (is_turned) {
    const int pair = threadIdx.x / kCellSide;
    const PatchPlace place = grid.place(patch);
    const float frequency = exp2f(-log2f(kVisionRopeBase) / kAxisPairs * (pair % kAxisPairs));
    const float scale = blockIdx.y == 0 ? kLog2E / sqrtf(kHeadSize) : 1;
    float2 turn;
    sincosf((pair < kAxisPairs ? place.row : place.column) * frequency, &turn.y, &turn.x);
    turns[pair][own_row] = {turn.x * scale, turn.y * scale};
    __syncthreads();
  }
  wait_for_predecessor();
  if (patch < range.first || patch >= range.end()) return;

  const PackedHeads out = blockIdx.y == 0 ? heads.queries : blockIdx.y == 1 ? heads.keys : heads.values;
  const int cell = threadIdx.x % kHeadSize / kCellSide;
  for (int head = threadIdx.x / kHeadSize; head < heads.count; head += kHeadsAtOnce) {
    const Bf16* in = projected[patch - range.first] + (blockIdx.y * heads.count + head) * kHeadSize;
    // With heads of 72 a cell straddles the two halves, so values go four at a time.
    const auto turned = [&](uint2 bits, int column) {
      const bool is_low = column < kPairs;
      const int pair = is_low ? column : column - kPairs;
      const float4 own = unpack_bf16(bits);
      const float4 other =
          unpack_bf16(load_as<uint2>(in + (is_low ? pair + kPairs : pair))) * (is_low ? -1 : 1);
      const auto turn = [&](int i, float a, float b) {
        return a * turns[pair + i][own_row].x + b * turns[pair + i][own_row].y;
      };
      return pack_bf16({turn(0, own.x, other.x), turn(1, own.y, other.y), turn(2, own.z, other.z),
                        turn(3, own.w, other.w)});
    };
    uint4 bits = load_as<uint4>(in + cell * kCellSide);
    if (is_turned) {
      const uint2 low = turned({bits.x, bits.y}, cell * kCellSide);
      const uint2 high = turned({bits.z, bits.w}, cell * kCellSide + 4);
      bits = {low.x, low.y, high.x, high.y};
    }
    store_as(out.at(head, patch, cell), bits);
  }
}

__global__ void gelu_kernel(const float* in, int count, Bf16* out) {
  release_successor();
  wait_for_predecessor();
  const int index = 4 * (blockIdx.x * kThreads + threadIdx.x);
  if (index >= count) return;
  const float4 x = load_as<float4>(in + index);
  store_as(out + index, pack_bf16(x * float4{normcdff(x.x), normcdff(x.y), normcdff(x.z), normcdff(x.w)}));
}

}  // namespace

void cut_patches(const Gpu& gpu, const VisionShape& shape, const PatchGrid& grid, PatchRange range,
                 GroupFrames pixels, const float* positions, Rows<Bf16> values, Rows<float> residual) {
  launch<cut_kernel>(gpu, {dim3(range.count), kPatchSide * kPatchSide}, shape, grid, range.first, pixels,
                     positions, values, residual);
}

void layer_norm(const Gpu& gpu, Rows<float> in, int num_rows, const float* gain, const float* bias,
                Bf16* out) {
  launch<layer_norm_kernel>(gpu, {dim3(ceil_div(num_rows, kWarps)), kThreads}, in, num_rows, gain, bias,
                            Rows<Bf16>{out, in.stride});
}

void pack_heads(const Gpu& gpu, const PatchGrid& grid, PatchRange range, Rows<Bf16> projected,
                const PatchHeads& heads) {
  const dim3 blocks(ceil_div(range.end(), kCellSide) - range.first / kCellSide, 3);
  with_head_size(heads, [&](auto size) {
    constexpr int kHeadSize = decltype(size)::value;
    launch<pack_kernel<kHeadSize>>(gpu, {blocks, kHeadsAtOnce * kHeadSize}, grid, range, projected, heads);
  });
}

void exact_gelu(const Gpu& gpu, const float* in, int count, Bf16* out) {
  launch<gelu_kernel>(gpu, {dim3(ceil_div(count, 4 * kThreads)), kThreads}, in, count, out);
}

}  // namespace qwick::cuda
