// Hopper's tiled product. Blocks persist from tile to tile. One warpgroup fills a ring of stages: the copy
// engine brings the weights, and the threads gather the input rows, so experts need no sorted copy of them.
// Each other warpgroup multiplies 64 of the rows.

#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/tiled_product.cuh"

namespace qwick::cuda {
namespace {

template <int kGroups_, int kHalf_, int kStages_>
struct Shape {
  static constexpr int kGroups = kGroups_;  // that multiply
  static constexpr int kHalf = kHalf_;
  static constexpr int kStages = kStages_;
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
  using Tiles = Tiling<kRows, kHalf>;

  struct Shared {
    char input[kStages][kRows * kStripBytes];
    char weights[kStages][2][kHalf * kStripBytes];
    char staging[4 * kGroups][TileWriter<kHalf>::kStagingBytes];
    float input_scales[kStages][kRows];
    float weight_scales[kStages][2];
    Barrier filled[kStages];
    Barrier emptied[kStages];
  };
};

using Wide = Shape<2, kWideBoxRows, 4>;
using Narrow = Shape<1, kNarrowBoxRows, 6>;  // for products with too few wide tiles to fill the card

#ifdef QWICK_HOPPER

template <typename S>
__device__ void request_weights(const typename S::Tiles& tiles, const Tile& tile, int strip, int stage,
                                typename S::Shared& shared) {
  shared.filled[stage].arrive_expecting(sizeof(shared.weights[stage]));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Segment& segment = tiles.segment(tile, half);
    copy_box(shared.weights[stage][half],
             S::kHalf == kWideBoxRows ? segment.wide_boxes : segment.narrow_boxes, strip * kStripBytes,
             tiles.weight_row(tile, half), shared.filled[stage]);
  }
}

template <bool kIsFp8, typename S>
__device__ void fill_stages(const TiledProduct& product, int num_strips, typename S::Shared& shared) {
  constexpr int kRowsAPass = kWarpgroupSize / 8;
  constexpr int kPasses = S::kRows / kRowsAPass;
  const int thread = threadIdx.x % kWarpgroupSize;
  int num_requested = 0;
  if (product.tiles == nullptr && thread == 0) {
    const typename S::Tiles tiles(product);
    const Tile tile = tiles[blockIdx.x];
    for (; num_requested < min(S::kStages, num_strips); ++num_requested) {
      request_weights<S>(tiles, tile, num_requested, num_requested, shared);
    }
  }
  wait_for_predecessor();

  const typename S::Tiles tiles(product);
  const int own_offset = swizzled<kStripBytes>(thread / 8, thread % 8);
  StageCursor stage{S::kStages};
  for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tile tile = tiles[index];
    uint32_t pieces[kPasses];  // where this thread's part of each row starts, in 16-byte pieces
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tiles.input_row(tile, min(pass * kRowsAPass + thread / 8, tile.num_rows - 1));
      pieces[pass] = row * (product.in.bytes.stride / 16) + thread % 8;
    }
    const float* input_scales = product.in.scales[tiles.input_row(tile, min(thread, tile.num_rows - 1))];
    const float* weight_scales = tiles.weight_scales(tile, thread % 2);
    for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
      shared.emptied[stage.index].wait(stage.parity ^ 1);
      if (thread == 0 && --num_requested < 0) request_weights<S>(tiles, tile, strip, stage.index, shared);
      const auto* source = reinterpret_cast<const uint4*>(product.in.bytes.values + strip * kStripBytes);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pass * kRowsAPass + thread / 8 >= tile.num_rows) continue;
        copy_async_16(shared.input[stage.index] + pass * kRowsAPass * kStripBytes + own_offset,
                      source + pieces[pass]);
      }
      if constexpr (kIsFp8) {
        if (thread < tile.num_rows)
          copy_async_4(&shared.input_scales[stage.index][thread], input_scales + strip);
        if (thread >= kWarpgroupSize - 2) {
          copy_async_4(&shared.weight_scales[stage.index][thread % 2], weight_scales + strip);
        }
      }
      shared.filled[stage.index].arrive_after_copies();
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

template <WeightFormat kFormat, typename S>
__device__ void multiply_tiles(const TiledProduct& product, int num_strips, typename S::Shared& shared) {
  using Writer = TileWriter<S::kHalf>;
  const int warp = warp_index();
  const int first_group_row = warp / 4 * 64;
  wait_for_predecessor();
  const typename S::Tiles tiles(product);
  StageCursor stage{S::kStages};
  const auto release = [&](int index) { shared.emptied[index].arrive_as_warp(); };
  // One half's products over the current strip.
  const auto start_half = [&](typename Writer::Sums& sums, int half, bool accumulates) {
    const uint64_t input = describe_tile(shared.input[stage.index] + first_group_row * kStripBytes);
    const uint64_t weights = describe_tile(shared.weights[stage.index][half]);
#pragma unroll
    for (int k = 0; k < kStripBytes / 32; ++k) {
      warpgroup_mma<kFormat>(sums, input + 2 * k, weights + 2 * k, accumulates || k > 0);
    }
  };

  for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tile tile = tiles[index];
    if (__shfl_sync(kAllLanes, tile.num_rows, 0) <= first_group_row) {
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        release(stage.index);
      }
      continue;
    }
    typename Writer::Sums sums[2] = {};
    if constexpr (kFormat == WeightFormat::kFp8Block) {
      // Each strip has its own scales, and the tensor cores' FP8 sums are too short to carry further anyway.
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        fence_async_proxy();
        const float* input_scales = shared.input_scales[stage.index] + 16 * warp + lane_index() / 4;
        const float row_scales[2] = {input_scales[0], input_scales[8]};
        const float2 weight_scales = load_as<float2>(shared.weight_scales[stage.index]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          typename Writer::Sums part;
          pin(part);
          begin_products();
          start_half(part, half, false);
          commit_products();
          const float weight_scale = half == 0 ? weight_scales.x : weight_scales.y;
          const float scales[2] = {row_scales[0] * weight_scale, row_scales[1] * weight_scale};
          wait_for_products<0>();
          pin(part);
          if (half == 1) release(stage.index);
#pragma unroll
          for (int fragment = 0; fragment < S::kHalf / 8; ++fragment) {
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[half][fragment][i] += scales[i / 2] * part[fragment][i];
          }
          pin(sums[half]);
        }
      }
    } else {
      int previous = 0;
      pin(sums[0]);
      pin(sums[1]);
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        fence_async_proxy();
        begin_products();
        start_half(sums[0], 0, true);
        start_half(sums[1], 1, true);
        commit_products();
        wait_for_products<1>();
        if (strip > 0) release(previous);
        previous = stage.index;
      }
      wait_for_products<0>();
      pin(sums[0]);
      pin(sums[1]);
      release(previous);
    }
    Writer(product, tile, 16 * warp, shared.staging[warp]).write(sums);
  }
}

#endif

template <WeightFormat kFormat, typename S>
__global__ void __launch_bounds__(S::kThreads, S::kGroups == 1 ? 2 : 1)
    product_kernel(const __grid_constant__ TiledProduct product, int num_strips) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  release_successor();
  if (threadIdx.x < S::kStages) {
    shared.filled[threadIdx.x].init(kWarpgroupSize + 1);
    shared.emptied[threadIdx.x].init(4 * S::kGroups);
    fence_async_proxy();
  }
  __syncthreads();
  if (warp_index() >= 4 * S::kGroups) {
    if constexpr (S::kGroups == 2) shrink_registers<56>();
    fill_stages<kFormat == WeightFormat::kFp8Block, S>(product, num_strips, shared);
  } else {
    if constexpr (S::kGroups == 2) grow_registers<224>();
    multiply_tiles<kFormat, S>(product, num_strips, shared);
  }
#endif
}

template <typename S>
void run(const Gpu& gpu, const TiledProduct& product) {
  const Launch shape{dim3(std::min(S::Tiles::most_tiles(product), gpu.num_sms * (S::kGroups == 1 ? 2 : 1))),
                     S::kThreads, sizeof(typename S::Shared)};
  const Weights& weights = product.any_weights();
  if (weights.format == WeightFormat::kFp8Block) {
    launch<product_kernel<WeightFormat::kFp8Block, S>>(gpu, shape, product, weights.num_strips());
  } else if (weights.format == WeightFormat::kF16) {
    launch<product_kernel<WeightFormat::kF16, S>>(gpu, shape, product, weights.num_strips());
  } else {
    launch<product_kernel<WeightFormat::kBf16, S>>(gpu, shape, product, weights.num_strips());
  }
}

}  // namespace

void multiply_on_hopper(const Gpu& gpu, const TiledProduct& product) {
  // Only a wide tile holds all the values that share an FP8 scale.
  const bool needs_wide =
      product.tiles != nullptr || (product.is_gated && product.gated_out.format == WeightFormat::kFp8Block);
  const bool fills_card = 2 * Wide::Tiles::most_tiles(product) > gpu.num_sms;
  if (needs_wide ||
      (fills_card && product.width > 2 * Narrow::kHalf && product.num_dense_rows > Narrow::kRows)) {
    run<Wide>(gpu, product);
  } else {
    run<Narrow>(gpu, product);
  }
}

}  // namespace qwick::cuda
