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
  // Threads that fill one stage. A narrow tile's stages are so quickly used that its warps take turns.
  static constexpr int kFillers = kGroups == 1 ? kWarpSize : kWarpgroupSize;
  using Tiles = Tiling<kRows, kHalf>;

  struct Shared {
    char input[kStages][kRows * kStripBytes];
    char weights[kStages][2][kHalf * kStripBytes];
    char staging[4 * kGroups][TileWriter<kHalf>::kStagingBytes];
    float input_scales[kStages][kRows];
    float weight_scales[kStages][2];
    TilePlace places[kStages];  // beside a tile's first strip
    Barrier filled[kStages];
    Barrier emptied[kStages];
  };
};

using Wide = Shape<2, kWideBoxRows, 4>;
using Narrow = Shape<1, kNarrowBoxRows, 6>;  // for products with too few wide tiles to fill the card

constexpr int kMostPrefetchBytes = 16 << 20;

#ifdef QWICK_HOPPER

template <typename S>
__device__ void request_weights(const typename S::Tiles& tiles, const Tile& tile, int strip, int stage,
                                typename S::Shared& shared) {
  if (strip == 0) shared.places[stage] = tile;
  shared.filled[stage].arrive_expecting(sizeof(shared.weights[stage]));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Segment& segment = tiles.segment(tile, half);
    copy_box(shared.weights[stage][half],
             S::kHalf == kWideBoxRows ? segment.wide_boxes : segment.narrow_boxes, strip * kStripBytes,
             tiles.weight_row(tile, half), shared.filled[stage]);
  }
}

__device__ void wait_for_input(const TiledProduct& product) {
  if (product.order != TiledProduct::kLater) wait_for_predecessor();
  if (product.order == TiledProduct::kFirst) release_successor();
}

template <bool kIsFp8, typename S>
__device__ void fill_stages(const TiledProduct& product, int num_strips, typename S::Shared& shared) {
  constexpr int kTurns = kWarpgroupSize / S::kFillers;
  constexpr int kRowsAPass = S::kFillers / 8;
  constexpr int kPasses = S::kRows / kRowsAPass;
  constexpr int kScalePasses = S::kRows / S::kFillers;
  const int thread = threadIdx.x % S::kFillers;
  const int own_turn = warp_index() % kTurns;
  const int num_early = product.tiles == nullptr ? min(S::kStages, num_strips) : 0;
  if (num_early > 0 && thread == 0) {
    const typename S::Tiles tiles(product);
    const Tile tile = tiles[blockIdx.x];
    for (int strip = own_turn; strip < num_early; strip += kTurns)
      request_weights<S>(tiles, tile, strip, strip, shared);
    // The ring of a narrow tile is too small to hide trips to main memory.
    if (kTurns > 1 && own_turn < 2 && tiles.count <= gridDim.x) {
      const Weights& weights = tiles.segment(tile, own_turn).weights;
      const int first = tiles.weight_row(tile, own_turn);
      const int bytes = min(min(S::kHalf, weights.rows - first) * weights.row_bytes,
                            kMostPrefetchBytes / (2 * tiles.count) / 16 * 16);
      if (bytes > 0) prefetch_to_l2(weights.at(first, 0), bytes);
    }
  }
  wait_for_input(product);

  const typename S::Tiles tiles(product);
  StageCursor stage{S::kStages};
  Tile next = tiles[min(blockIdx.x, tiles.count - 1)];
  for (int index = blockIdx.x; index < tiles.count; index += gridDim.x) {
    const Tile tile = next;
    next = tiles[min(index + gridDim.x, tiles.count - 1)];
    uint32_t pieces[kPasses];  // where this thread's part of each row starts, in 16-byte pieces
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tiles.input_row(tile, min(pass * kRowsAPass + thread / 8, tile.num_rows - 1));
      pieces[pass] = row * (product.in.bytes.stride / 16) + thread % 8;
    }
    const float* input_scales[kScalePasses];
#pragma unroll
    for (int pass = 0; pass < kScalePasses; ++pass) {
      input_scales[pass] =
          product.in.scales[tiles.input_row(tile, min(pass * S::kFillers + thread, tile.num_rows - 1))];
    }
    const float* weight_scales = tiles.weight_scales(tile, thread % 2);
    for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
      if (stage.index % kTurns != own_turn) continue;
      shared.emptied[stage.index].wait(stage.parity ^ 1);
      if (thread == 0 && (index != blockIdx.x || strip >= num_early))
        request_weights<S>(tiles, tile, strip, stage.index, shared);
      const auto* source = reinterpret_cast<const uint4*>(product.in.bytes.values + strip * kStripBytes);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRowsAPass + thread / 8;
        if (row < tile.num_rows)
          copy_async_16(shared.input[stage.index] + swizzled<kStripBytes>(row, thread % 8),
                        source + pieces[pass]);
      }
      if constexpr (kIsFp8) {
#pragma unroll
        for (int pass = 0; pass < kScalePasses; ++pass) {
          const int row = pass * S::kFillers + thread;
          if (row < tile.num_rows)
            copy_async_4(&shared.input_scales[stage.index][row], input_scales[pass] + strip);
        }
        if (thread >= S::kFillers - 2)
          copy_async_4(&shared.weight_scales[stage.index][thread % 2], weight_scales + strip);
      }
      shared.filled[stage.index].arrive_after_copies();
    }
  }
  commit_copies();
  wait_for_copies<0>();
  wait_for_predecessor();
}

template <WeightFormat kFormat, typename S>
__device__ void multiply_tiles(const TiledProduct& product, int num_strips, typename S::Shared& shared) {
  using Writer = TileWriter<S::kHalf>;
  const int warp = warp_index();
  const int first_group_row = warp / 4 * 64;
  wait_for_input(product);
  const int num_tiles = typename S::Tiles(product).count;
  StageCursor stage{S::kStages};
  const auto release = [&](int index) { shared.emptied[index].arrive_as_warp(); };
  // The products over the current strip of one half, or of both if `sums` is wide enough.
  const auto start_half = [&](auto& sums, int half, bool accumulates) {
    const uint64_t input = describe_tile(shared.input[stage.index] + first_group_row * kStripBytes);
    const uint64_t weights = describe_tile(shared.weights[stage.index][half]);
#pragma unroll
    for (int k = 0; k < kStripBytes / 32; ++k) {
      warpgroup_mma<kFormat>(sums, input + 2 * k, weights + 2 * k, accumulates || k > 0);
    }
  };

  for (int index = blockIdx.x; index < num_tiles; index += gridDim.x) {
    shared.filled[stage.index].wait(stage.parity);
    const TilePlace tile = shared.places[stage.index];
    if (__shfl_sync(kAllLanes, tile.num_rows, 0) <= first_group_row) {
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        release(stage.index);
      }
      continue;
    }
    typename Writer::Sums sums[2] = {};
    using Both = float[S::kHalf / 4][4];
    // A narrow tile's products are too small to cover their latency, so both halves go as one.
    constexpr int kHalvesAtOnce = S::kGroups == 1 ? 2 : 1;
    if constexpr (kFormat == WeightFormat::kFp8Block) {
      // Each strip has its own scales, and the tensor cores' FP8 sums are too short to carry further anyway.
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        fence_async_proxy();
        const float* input_scales = shared.input_scales[stage.index] + 16 * warp + lane_index() / 4;
        const float row_scales[2] = {input_scales[0], input_scales[8]};
        const float2 weight_scales = load_as<float2>(shared.weight_scales[stage.index]);
#pragma unroll
        for (int first_half = 0; first_half < 2; first_half += kHalvesAtOnce) {
          float part[kHalvesAtOnce * S::kHalf / 8][4];
          pin(part);
          begin_products();
          start_half(part, first_half, false);
          commit_products();
          wait_for_products<0>();
          pin(part);
          if (first_half + kHalvesAtOnce == 2) release(stage.index);
#pragma unroll
          for (int half = first_half; half < first_half + kHalvesAtOnce; ++half) {
            const float weight_scale = half == 0 ? weight_scales.x : weight_scales.y;
            const float scales[2] = {row_scales[0] * weight_scale, row_scales[1] * weight_scale};
#pragma unroll
            for (int i = 0; i < S::kHalf / 2; ++i) {
              sums[half][i / 4][i % 4] +=
                  scales[i % 4 / 2] * part[(half - first_half) * S::kHalf / 8 + i / 4][i % 4];
            }
            pin(sums[half]);
          }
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
        if constexpr (kHalvesAtOnce == 2) {
          start_half(reinterpret_cast<Both&>(sums), 0, true);
        } else {
          start_half(sums[0], 0, true);
          start_half(sums[1], 1, true);
        }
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
  if (product.order != TiledProduct::kFirst) release_successor();
  if (threadIdx.x < S::kStages) {
    shared.filled[threadIdx.x].init(S::kFillers + 1);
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
  const int num_blocks = std::min(S::Tiles::most_tiles(product), gpu.num_sms * (S::kGroups == 1 ? 2 : 1));
  const int least_bytes =
      num_blocks <= gpu.num_sms && product.order == TiledProduct::kAlone ? gpu.exclusive_shared_bytes() : 0;
  const Launch shape{dim3(num_blocks), S::kThreads, std::max<int>(sizeof(typename S::Shared), least_bytes)};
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
