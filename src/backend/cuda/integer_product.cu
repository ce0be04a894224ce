// The tiled product that decodes its weights, for every card. Blocks persist from tile to tile. Four warps
// fill a ring of stages, and the others multiply.

#include <climits>

#include "backend/cuda/integer_sums.cuh"

namespace qwick::cuda {
namespace packed {
namespace {

constexpr int kFillers = kWarpgroupSize;
constexpr int kThreads = kMultipliers * kWarpSize + kFillers;
constexpr int kMostHeaderBytes = layout_of(WeightFormat::kInt8Group32).header_bytes();
constexpr int kMostStepBytes = layout_of(WeightFormat::kInt8Group32).step_bytes();
constexpr int kPrefetchBytes = 8 << 10;  // of each panel, before the input is there

// It lies between the stages and the codebooks.
struct Context {
  BlockScales scales[kMultipliers][2];
  Tile tiles[kMostStages];  // beside a tile's first step
  Barrier filled[kMostStages];
  Barrier emptied[kMostStages];
};

// Tiles that run at the same time form a patch, so that both operands stay in L2. An expert's may have more
// than plan.tile_rows rows.
__device__ Tile find_tile(const ProductPlan& plan, int row_tiles, int index) {
  constexpr int kBandTiles = 16;
  const int first_in_band = index / (kBandTiles * plan.column_tiles()) * kBandTiles;
  if (index >= row_tiles * plan.column_tiles()) return {};
  const int band_tiles = min(kBandTiles, row_tiles - first_in_band);
  const int within = index - first_in_band * plan.column_tiles();
  const int row_tile = first_in_band + within % band_tiles;
  const int first_column = within / band_tiles * plan.tile_columns();
  if (row_tile < plan.dense_tiles()) {
    const int first_row = row_tile * plan.tile_rows;
    return {first_row, min(plan.tile_rows, plan.num_dense_rows - first_row), first_column, -1};
  }
  const RowTile rows = plan.tiles[row_tile - plan.dense_tiles()];
  return {rows.first_row, rows.num_rows, first_column, rows.expert};
}

// Eight threads fetch a panel, and every sixteenth input row.
template <bool kIsNarrow>
class Filler {
 public:
  __device__ Filler(const ProductPlan& plan, char* stages, Context& context)
      : plan_(plan), stages_(stages), context_(context), stage_{plan.num_stages} {}

  __device__ void run() {
    if (plan_.tiles == nullptr && piece() == 0) {
      const Tile tile = find_tile(plan_, plan_.dense_tiles(), blockIdx.x);
      const Weights& weights = tile.weights(plan_, own() % 2);
      if (is_packed(weights.format)) {
        const int bytes = min(kPrefetchBytes, plan_.num_steps * weights.step_bytes());
        prefetch_to_l2(weights.block_at(tile.weight_row(plan_, own() / 2, own() % 2), first_step() / kSteps),
                       bytes);
      }
    }
    wait_and_release();
    const int row_tiles = plan_.dense_tiles() + (plan_.tiles != nullptr ? *plan_.num_tiles : 0);
    Tile next = find_tile(plan_, row_tiles, blockIdx.x);
    for (int index = blockIdx.x + gridDim.x; next.num_rows > 0;) {
      Tile tile = next;
      tile.num_rows = min(tile.num_rows, plan_.tile_rows);
      next.first_row += tile.num_rows;
      next.num_rows -= tile.num_rows;
      if (next.num_rows == 0) {
        next = find_tile(plan_, row_tiles, index);
        index += gridDim.x;
      }
      fill(tile);
    }
    begin_stage();
    announce(next);
    end_stage();
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  __device__ static int own() { return threadIdx.x % kFillers / 8; }
  __device__ static int piece() { return threadIdx.x % 8; }
  __device__ int first_step() const { return plan_.split_of(own() / 2, own() % 2) * plan_.num_steps; }

  __device__ char* begin_stage() {
    context_.emptied[stage_.index].wait(stage_.parity ^ 1);
    return stages_ + stage_.index * plan_.stage_bytes();
  }
  __device__ void announce(const Tile& tile) {
    if (threadIdx.x % kFillers == 0) context_.tiles[stage_.index] = tile;
  }
  __device__ void end_stage() {
    context_.filled[stage_.index].arrive_after_copies();
    if (threadIdx.x % kFillers == 0) context_.filled[stage_.index].arrive();
    stage_.advance();
  }

  // This loop takes issue slots from the multipliers, so all that it can is worked out before.
  __device__ void fill(const Tile& tile) {
    constexpr int kPasses = (kIsNarrow ? kNarrowTileRows : kMostInputRows) / kPanels;
    const uint8_t* inputs[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tile.first_row + min(pass * kPanels + own(), tile.num_rows - 1);
      inputs[pass] =
          plan_.in[tile.expert >= 0 && plan_.sources != nullptr ? plan_.sources[row] : row] + 16 * piece();
    }
    const int rows_left = tile.num_rows - own();
    const Weights& weights = tile.weights(plan_, own() % 2);
    const int row = tile.weight_row(plan_, own() / 2, own() % 2);
    const uint8_t* source = weights.block_at(row, first_step() / kSteps) + 16 * piece();
    const int header_bytes = weights.header_bytes;
    const int step_bytes = weights.step_bytes();
    const int panel_offset = kept(plan_.input_bytes() + own() * plan_.panel_bytes + 16 * piece());
    const int input_offset = kept(swizzled<kStripBytes>(own(), piece()));
    const int own_bytes = kept(step_bytes - 16 * piece());
    begin_stage();
    announce(tile);
#pragma unroll 1
    for (int step = 0; step < plan_.num_steps; ++step) {
      char* stage = begin_stage();
      if (step_bytes > 0) {
        if (step % kSteps == 0) {
          request<kMostHeaderBytes>(stage + panel_offset, source, header_bytes - 16 * piece());
          source += header_bytes;
        }
        request<kMostStepBytes / 2>(stage + panel_offset + header_bytes, source, own_bytes);
        if (step_bytes > kMostStepBytes / 2) {
          request<kMostStepBytes / 2>(stage + panel_offset + header_bytes + kMostStepBytes / 2,
                                      source + kMostStepBytes / 2, own_bytes - kMostStepBytes / 2);
        }
        source += step_bytes;
      } else {
        request_row_major(weights, row, first_step() + step, stage + panel_offset - 16 * piece());
      }
      char* rows = stage + input_offset;
      uint32_t first_byte = step * kStripBytes;
#pragma unroll 1
      for (int split = 0; split < plan_.splits; ++split) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass * kPanels < rows_left)
            copy_async_16(rows + pass * kPanels * kStripBytes, inputs[pass] + first_byte);
        }
        rows += plan_.tile_rows * kStripBytes;
        first_byte += plan_.num_steps * kStripBytes;
      }
      end_stage();
    }
  }

  // This thread's pieces of the next `bytes`.
  template <int kMostBytes>
  __device__ static void request(char* to, const uint8_t* from, int bytes) {
#pragma unroll
    for (int at = 0; at < kMostBytes; at += 128) {
      if (at < bytes) copy_async_16(to + at, from + at);
    }
  }

  __device__ static void request_row_major(const Weights& weights, int first_row, int step, char* panel) {
    const int step_bytes = kStepColumns * value_bytes(weights.format);
    if (16 * piece() >= step_bytes) return;
#pragma unroll 1
    for (int row = 0; row < kRows; ++row) {
      copy_async_16(panel + swizzled<kStripBytes>(row, piece()),
                    weights.at(min(first_row + row, weights.rows - 1), 0) + step * step_bytes + 16 * piece());
    }
  }

  const ProductPlan& plan_;
  char* stages_;
  Context& context_;
  StageCursor stage_;
};

// Only networks that mix these formats with others come here.
__device__ __noinline__ uint4 decode_row_major(WeightFormat format, const float* scale, const char* panel,
                                               int k) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int byte = (16 * k + i / 2 * 8 + lane_index() % 4 * 2) * value_bytes(format);
    const char* at = panel + swizzled<kStripBytes>(lane_index() / 4 * 2 + i % 2, byte / 16) + byte % 16;
    if (format == WeightFormat::kFp8Block) {
      const float2 values = unpack_bf16(widen_fp8(load_as<uint16_t>(at)).x);
      pairs[i] = pack_bf16(values.x * kFp8Rebias * *scale, values.y * kFp8Rebias * *scale);
    } else {
      const float2 values = __half22float2(load_as<__half2>(at));
      pairs[i] = format == WeightFormat::kF16 ? pack_bf16(values.x, values.y) : load_as<uint32_t>(at);
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int kFragments, bool kUsesWarpgroups>
__device__ __forceinline__ void multiply_tiles(const ProductPlan& plan, const char* stages,
                                               Context& context) {
  const int warp = warp_index();
  auto* points = reinterpret_cast<uint32_t*>(&context + 1);
  copy_async(points, plan.points.values, plan.points.bytes, threadIdx.x, kMultipliers * kWarpSize);
  commit_copies();
  wait_for_copies<0>();
  sync_some<1, kMultipliers * kWarpSize>();
  wait_and_release();
  const int input_offset = plan.split_of(warp, 0) * plan.tile_rows * kStripBytes;
  const int input_gap = plan.splits == 4 ? plan.tile_rows * kStripBytes : 0;
  const int panels_offset = kept(plan.input_bytes() + 2 * warp * plan.panel_bytes);
  const int stage_bytes = plan.stage_bytes();
  const int lane = kept(lane_index());
  int stage_offset = 0;
  StageCursor stage{plan.num_stages};
  // The bound is never reached, but without one the compiler takes the loop for divergent.
  for (int count = 0; count < INT_MAX; ++count) {
    context.filled[stage.index].wait(stage.parity);
    Tile tile = context.tiles[stage.index];
    tile.num_rows = uniform(tile.num_rows);
    tile.expert = uniform(tile.expert);
    if (tile.num_rows == 0) break;
    Sums<kFragments, kUsesWarpgroups> sums;
    BlockScales(&scales)[2] = context.scales[warp];
    const char* panels[2];
    StepWeights weights[2];
    unsigned step = 0;
    const auto add_steps = [&](auto decode) __attribute__((always_inline)) {
#pragma unroll 1
      do {
        const char* bytes = stages + stage_offset;
        panels[0] = bytes + panels_offset;
        panels[1] = panels[0] + plan.panel_bytes;
        context.filled[stage.index].wait(stage.parity);
        decode();
        sums.add(tile.num_rows, weights, bytes + input_offset, input_gap);
        __syncwarp();
        if (lane == 0) context.emptied[stage.index].arrive();
        stage.advance();
        stage_offset = stage.index == 0 ? 0 : stage_offset + stage_bytes;
      } while (++step < plan.num_steps);
    };
    const auto decode_packed = [&](auto format, int own_lane) __attribute__((always_inline)) {
      constexpr int kHeaderBytes = layout_of(decltype(format)::value).header_bytes();
      if (step % kSteps == 0) decode_scales(format, own_lane, panels, scales);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        decode_step(format, own_lane, panels[i] + kHeaderBytes, step % kSteps, scales[i], points, weights[i]);
      }
    };
    const auto add_steps_of = [&](auto format) __attribute__((always_inline)) {
      add_steps([&]() __attribute__((always_inline)) { decode_packed(format, lane); });
    };
    // The commonest formats have loops of their own. The others are chosen anew at each step, for less code.
    const auto stored = static_cast<WeightFormat>(uniform(static_cast<int>(tile.weights(plan, 0).format)));
    if (stored == WeightFormat::kQ4K) {
      add_steps_of(Format<WeightFormat::kQ4K>());
    } else if (stored == WeightFormat::kQ6K) {
      add_steps_of(Format<WeightFormat::kQ6K>());
    } else if (stored == WeightFormat::kInt4Group128) {
      add_steps_of(Format<WeightFormat::kInt4Group128>());
    } else {
      add_steps([&]() __attribute__((always_inline)) {
        if (is_packed(stored)) return with_format(stored, lane, decode_packed);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int strip = (plan.split_of(warp, i) * plan.num_steps + step) * kStepColumns / kFp8Block;
          const float* scale = tile.weights(plan, i).scale_at(tile.weight_row(plan, warp, i), strip);
#pragma unroll
          for (int k = 0; k < kStepColumns / 16; ++k)
            weights[i][k] = decode_row_major(stored, scale, panels[i], k);
        }
      });
    }
    sums.complete(plan, tile, warp, reinterpret_cast<float4*>(context.scales[warp | 4]));
    sums.write(plan, tile, warp);
  }
}

template <bool kIsNarrow>
__global__ void __launch_bounds__(kThreads, kIsNarrow ? 2 : 1)
    decoding_kernel(const __grid_constant__ ProductPlan plan) {
  extern __shared__ __align__(1024) char memory[];
  auto& context = *reinterpret_cast<Context*>(memory + plan.num_stages * plan.stage_bytes());
  if (threadIdx.x < plan.num_stages) {
    context.filled[threadIdx.x].init(kFillers + 1);
    context.emptied[threadIdx.x].init(kMultipliers);
  }
  __syncthreads();
#ifdef QWICK_HOPPER
  if (warp_index() >= kMultipliers) {
    shrink_registers<kIsNarrow ? 48 : 72>();
    Filler<kIsNarrow>(plan, memory, context).run();
  } else {
    grow_registers<kIsNarrow ? 96 : 216>();
    multiply_tiles<(kIsNarrow ? kNarrowTileRows : kMostInputRows) / 8, true>(plan, memory, context);
  }
#else
  if (warp_index() >= kMultipliers) return Filler<kIsNarrow>(plan, memory, context).run();
  multiply_tiles<(kIsNarrow ? kNarrowTileRows : kMostInputRows / 2) / 8, false>(plan, memory, context);
#endif
}

void run(const Gpu& gpu, const TiledProduct& product, bool out_holds_gate = false) {
  ProductPlan plan = plan_product(gpu, product, sizeof(Context));
  plan.out_holds_gate = out_holds_gate;
  const Launch shape{dim3(plan.num_blocks), kThreads, plan.shared_bytes};
  plan.tile_rows == kNarrowTileRows ? launch<decoding_kernel<true>>(gpu, shape, plan)
                                    : launch<decoding_kernel<false>>(gpu, shape, plan);
}

}  // namespace
}  // namespace packed

void decode_and_multiply(const Gpu& gpu, const TiledProduct& product) {
  if (!product.is_gated) return packed::run(gpu, product);
  TiledProduct side = product;
  side.out = {Destination::kStoreBf16, product.gated_out.bytes.values, product.gated_out.bytes.stride / 2};
  const auto is_mixed = [](const Segment(&sides)[2]) {
    return sides[0].weights.format != sides[1].weights.format;
  };
  if (!is_mixed(product.dense) && !is_mixed(product.grouped)) return packed::run(gpu, side);
  side.is_gated = false;
  packed::run(gpu, side);
  side.dense[0] = product.dense[1];
  side.grouped[0] = product.grouped[1];
  packed::run(gpu, side, true);
}

}  // namespace qwick::cuda
