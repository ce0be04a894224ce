// The tiled product that decodes its weights, for every card. Blocks persist from tile to tile. Four warps
// fill a ring of stages, and the others multiply.

#include "backend/cuda/integer_sums.cuh"

namespace qwick::cuda {
namespace packed {
namespace {

constexpr int kFillers = kWarpgroupSize;
constexpr int kThreads = kMultipliers * kWarpSize + kFillers;
constexpr int kMostPanelBytes =
    layout_of(WeightFormat::kInt8Group32).header_bytes() + layout_of(WeightFormat::kInt8Group32).step_bytes();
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

  __device__ void fill(const Tile& tile) {
    constexpr int kPasses = kMostInputRows / kPanels;
    constexpr uint32_t kAbsent = ~0U;
    uint32_t pieces[kPasses];  // where this thread's part of each row starts, in 16-byte pieces
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int split = pass * kPanels >> (__ffs(plan_.tile_rows) - 1);
      const int row = (pass * kPanels + own()) & (plan_.tile_rows - 1);
      pieces[pass] = kAbsent;
      if (split >= plan_.splits || row >= tile.num_rows) continue;
      const uint32_t source = tile.expert >= 0 && plan_.sources != nullptr
                                  ? plan_.sources[tile.first_row + row]
                                  : tile.first_row + row;
      pieces[pass] = source * (plan_.in.stride / 16) + split * plan_.num_steps * 8 + piece();
    }
    const Weights& weights = tile.weights(plan_, own() % 2);
    const int row = tile.weight_row(plan_, own() / 2, own() % 2);
    const uint8_t* source = weights.block_at(row, first_step() / kSteps) + 16 * piece();
    const int header_bytes = weights.header_bytes;
    const int step_bytes = weights.step_bytes();
    for (int step = 0; step < plan_.num_steps; ++step) {
      char* stage = begin_stage();
      if (step == 0) announce(tile);
      char* panel = stage + plan_.input_bytes() + own() * plan_.panel_bytes;
      if (step_bytes > 0) {
        const int skipped = step % kSteps == 0 ? 0 : header_bytes;
        const int bytes = header_bytes + step_bytes - skipped;
#pragma unroll
        for (int at = 0; at < kMostPanelBytes; at += 128) {
          if (at < bytes - 16 * piece()) copy_async_16(panel + skipped + 16 * piece() + at, source + at);
        }
        source += bytes;
      } else {
        request_row_major(weights, row, first_step() + step, panel);
      }
      const uint4* input = reinterpret_cast<const uint4*>(plan_.in.values) + 8 * step;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (pieces[pass] != kAbsent)
          copy_async_16(stage + swizzled<kStripBytes>(own(), piece()) + pass * kPanels * kStripBytes,
                        input + pieces[pass]);
      }
      end_stage();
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
__device__ __noinline__ uint4 decode_row_major(WeightFormat format, float scale, const char* panel, int k) {
  uint32_t pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int byte = (16 * k + i / 2 * 8 + lane_index() % 4 * 2) * value_bytes(format);
    const char* at = panel + swizzled<kStripBytes>(lane_index() / 4 * 2 + i % 2, byte / 16) + byte % 16;
    if (format == WeightFormat::kFp8Block) {
      const float2 values = unpack_bf16(widen_fp8(load_as<uint16_t>(at)).x);
      pairs[i] = pack_bf16(values.x * kFp8Rebias * scale, values.y * kFp8Rebias * scale);
    } else {
      const float2 values = __half22float2(load_as<__half2>(at));
      pairs[i] = format == WeightFormat::kF16 ? pack_bf16(values.x, values.y) : load_as<uint32_t>(at);
    }
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

template <int kFragments>
__device__ void multiply_tiles(const ProductPlan& plan, const char* stages, Context& context,
                               uint32_t* points) {
  const int warp = warp_index();
  copy_async(points, plan.points.values, plan.points.bytes, threadIdx.x, kMultipliers * kWarpSize);
  commit_copies();
  wait_for_copies<0>();
  sync_some<1, kMultipliers * kWarpSize>();
  wait_and_release();
  const int split_bytes = plan.tile_rows * kStripBytes;
  const int input_offsets[2] = {plan.split_of(warp, 0) * split_bytes, plan.split_of(warp, 1) * split_bytes};
  const int panels_offset = plan.input_bytes() + 2 * warp * plan.panel_bytes;
  for (StageCursor stage{plan.num_stages};;) {
    context.filled[stage.index].wait(stage.parity);
    Tile tile = context.tiles[stage.index];
    tile.num_rows = __shfl_sync(kAllLanes, tile.num_rows, 0);
    tile.expert = __shfl_sync(kAllLanes, tile.expert, 0);
    if (tile.num_rows == 0) return;
    const WeightFormat formats[2] = {tile.weights(plan, 0).format, tile.weights(plan, 1).format};
    Sums<kFragments> sums;
#pragma unroll 1
    for (unsigned step = 0; step < plan.num_steps; ++step, stage.advance()) {
      context.filled[stage.index].wait(stage.parity);
      const char* bytes = stages + stage.index * plan.stage_bytes();
      const char* panels = bytes + panels_offset;
      sums.add(tile.num_rows, {bytes + input_offsets[0], bytes + input_offsets[1]},
               [&](int panel, StepWeights& out) {
                 const char* own = panels + panel * plan.panel_bytes;
                 if (is_packed(formats[panel])) {
                   return with_format(formats[panel], [&](auto format, int lane) {
                     constexpr int kHeaderBytes = layout_of(decltype(format)::value).header_bytes();
                     if (step % kSteps == 0) decode_scales(format, lane, own, context.scales[warp][panel]);
                     decode_step(format, lane, own + kHeaderBytes, step % kSteps, context.scales[warp][panel],
                                 points, out);
                   });
                 }
                 const int strip =
                     (plan.split_of(warp, panel) * plan.num_steps + step) * kStepColumns / kFp8Block;
                 const float scale =
                     formats[panel] == WeightFormat::kFp8Block
                         ? *tile.weights(plan, panel).scale_at(tile.weight_row(plan, warp, panel), strip)
                         : 1;
#pragma unroll
                 for (int k = 0; k < kStepColumns / 16; ++k)
                   out[k] = decode_row_major(formats[panel], scale, own, k);
               });
      context.emptied[stage.index].arrive_as_warp();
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
  if (warp_index() >= kMultipliers) {
#ifdef QWICK_HOPPER
    shrink_registers<kIsNarrow ? 48 : 56>();
#endif
    Filler(plan, memory, context).run();
  } else {
#ifdef QWICK_HOPPER
    grow_registers<kIsNarrow ? 96 : 224>();
    constexpr int kWideTileRows = kMostInputRows;
#else
    constexpr int kWideTileRows = kMostInputRows / 2;
#endif
    multiply_tiles<(kIsNarrow ? kNarrowTileRows : kWideTileRows) / 8>(
        plan, memory, context, reinterpret_cast<uint32_t*>(&context + 1));
  }
}

}  // namespace
}  // namespace packed

void decode_and_multiply(const Gpu& gpu, const TiledProduct& product) {
  using namespace packed;
  const ProductPlan plan = plan_product(gpu, product, sizeof(Context));
  const Launch shape{dim3(plan.num_blocks), kThreads, plan.shared_bytes};
  plan.tile_rows == kNarrowTileRows ? launch<decoding_kernel<true>>(gpu, shape, plan)
                                    : launch<decoding_kernel<false>>(gpu, shape, plan);
}

}  // namespace qwick::cuda
