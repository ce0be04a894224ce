// The tiled product for cards without Hopper's instructions. FP8 weights are widened to BF16 as they are
// used.

#include "backend/cuda/tiled_product.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kRows = 16 * kWarps;
constexpr int kHalf = 64;
constexpr int kStages = 3;
using Tiles = Tiling<kRows, kHalf>;
using Sums = TileWriter<kHalf>::Sums;

template <WeightFormat kFormat>
struct Stage {
  static constexpr int kInputBytes = kStripBytes * sizeof(Bf16) / value_bytes(kFormat);

  char input[kRows * kInputBytes];
  char weights[2][kHalf * kStripBytes];
};

template <WeightFormat kFormat>
__device__ void request(const Tiles& tiles, const Tile& tile, const int* input_rows, int strip,
                        Stage<kFormat>& stage) {
  constexpr int kInputBytes = Stage<kFormat>::kInputBytes;
  constexpr int kInputPieces = kInputBytes / 16;
  for (int row = threadIdx.x / kInputPieces; row < tile.num_rows; row += kThreads / kInputPieces) {
    const int piece = threadIdx.x % kInputPieces;
    copy_async_16(stage.input + swizzled<kInputBytes>(row, piece),
                  tiles.product.in.bytes[input_rows[row]] + strip * kInputBytes + 16 * piece);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Weights& weights = tiles.segment(tile, half).weights;
#pragma unroll
    for (int pass = 0; pass < kHalf * 8 / kThreads; ++pass) {
      const int row = pass * (kThreads / 8) + threadIdx.x / 8;
      const int source_row = min(tiles.weight_row(tile, half) + row, weights.rows - 1);
      copy_async_16(stage.weights[half] + swizzled<kStripBytes>(row, threadIdx.x % 8),
                    weights.at(source_row, strip) + threadIdx.x % 8 * 16);
    }
  }
}

// Read as 16-bit matrices, FP8 weights give lane t columns 4 t to 4 t + 3 of every 16. The input follows that
// order.
__device__ void multiply_strip(const Stage<WeightFormat::kFp8Block>& stage, const float (&scales)[2],
                               Sums (&sums)[2]) {
  constexpr int kInputBytes = Stage<WeightFormat::kFp8Block>::kInputBytes;
  const int row = threadIdx.x / kWarpSize * 16 + lane_index() / 4;
  const int t = lane_index() % 4;
  uint4 input[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) {
    const uint2 upper = load_as<uint2>(stage.input + swizzled<kInputBytes>(row, 2 * k + t / 2) + t % 2 * 8);
    const uint2 lower =
        load_as<uint2>(stage.input + swizzled<kInputBytes>(row + 8, 2 * k + t / 2) + t % 2 * 8);
    input[k] = {upper.x, lower.x, upper.y, lower.y};
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int block = 0; block < kHalf / 16; ++block) {
      float parts[2][4] = {};
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const uint4 bytes = load_b<kStripBytes>(stage.weights[half], block, k);
        const uint32_t fours[4] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint2 b = widen_fp8(fours[i]);
          mma(parts[i / 2], input[2 * k + i % 2], b.x, b.y);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        sums[half][2 * block + i / 4][i % 4] += parts[i / 4][i % 4] * kFp8Rebias * scales[half];
      }
    }
  }
}

template <WeightFormat kFormat>
__device__ void multiply_strip(const Stage<kFormat>& stage, const float (&)[2], Sums (&sums)[2]) {
#pragma unroll
  for (int k = 0; k < kStripBytes / 32; ++k) {
    const uint4 input = load_a<kStripBytes>(stage.input, threadIdx.x / kWarpSize, k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int block = 0; block < kHalf / 16; ++block) {
        mma_block<kFormat>(sums[half], block, input, load_b<kStripBytes>(stage.weights[half], block, k));
      }
    }
  }
}

template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads)
    product_kernel(const __grid_constant__ TiledProduct product, int num_strips) {
  extern __shared__ __align__(128) char memory[];
  __shared__ int input_rows[kRows];
  auto* stages = reinterpret_cast<Stage<kFormat>*>(memory);
  release_successor();
  wait_for_predecessor();
  const Tiles tiles(product);
  if (blockIdx.x >= tiles.count) return;
  const Tile tile = tiles[blockIdx.x];
  if (threadIdx.x < tile.num_rows) input_rows[threadIdx.x] = tiles.input_row(tile, threadIdx.x);
  __syncthreads();

  const int warp = warp_index();
  Sums sums[2] = {};
  for (int strip = 1 - kStages; strip < num_strips; ++strip) {
    float scales[2] = {};
    if (kFormat == WeightFormat::kFp8Block && strip >= 0) {
      for (int half = 0; half < 2; ++half) scales[half] = tiles.weight_scales(tile, half)[strip];
    }
    wait_for_copies<kStages - 2>();
    __syncthreads();
    if (const int ahead = strip + kStages - 1; ahead < num_strips) {
      request(tiles, tile, input_rows, ahead, stages[ahead % kStages]);
    }
    commit_copies();
    if (strip >= 0 && 16 * warp < tile.num_rows) multiply_strip(stages[strip % kStages], scales, sums);
  }
  __syncthreads();
  TileWriter<kHalf>(product, tile, 16 * warp, memory + warp * TileWriter<kHalf>::kStagingBytes).write(sums);
}

template <WeightFormat kFormat>
void run(const Gpu& gpu, const TiledProduct& product) {
  launch<product_kernel<kFormat>>(
      gpu, {dim3(Tiles::most_tiles(product)), kThreads, kStages * sizeof(Stage<kFormat>)}, product,
      product.any_weights().num_strips());
}

}  // namespace

void multiply_on_any_card(const Gpu& gpu, const TiledProduct& product) {
  switch (product.any_weights().format) {
    case WeightFormat::kFp8Block: return run<WeightFormat::kFp8Block>(gpu, product);
    case WeightFormat::kF16: return run<WeightFormat::kF16>(gpu, product);
    default: return run<WeightFormat::kBf16>(gpu, product);
  }
}

}  // namespace qwick::cuda
