// Attention for long sequences on Hopper. One thread has the copy engine bring a page at a time. Two
// warpgroups take 64 queries each, so that one's softmax runs during the other's products.

#include "backend/cuda/attention_tile.cuh"
#include "backend/cuda/hopper.cuh"

namespace qwick::cuda {
namespace {

constexpr int kGroups = 2;
constexpr int kGroupQueries = 64;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
constexpr int kPanelColumns = kStripBytes / sizeof(Bf16);

// 64 queries, keys or values by 64 of their columns.
using Panel = char[kPageTokens * kStripBytes];

template <int kHeadSize>
struct Shared {
  static constexpr int kPanels = kHeadSize / kPanelColumns;
  static constexpr int kStages = kHeadSize == 256 ? 2 : 4;

  Panel queries[kGroups][kPanels];
  Panel pages[kStages][2][kPanels];  // keys, values
  Barrier filled[kStages][2];
  Barrier emptied[kStages][2];
};

#ifdef QWICK_HOPPER

template <int kHeadSize>
__device__ void fetch_pages(const QueryTile& tile, Shared<kHeadSize>& shared) {
  const KvPages& pages = tile.attention.pages;
  StageCursor stage{Shared<kHeadSize>::kStages};
  for (int key = tile.tile.first_key; key < tile.end_key; key += kPageTokens, stage.advance()) {
    const int row = tile.page_row(key);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Barrier& filled = shared.filled[stage.index][side];
      shared.emptied[stage.index][side].wait(stage.parity ^ 1);
      filled.arrive_expecting(sizeof(shared.pages[0][0]));
#pragma unroll
      for (int panel = 0; panel < Shared<kHeadSize>::kPanels; ++panel) {
        copy_box(shared.pages[stage.index][side][panel], side == 0 ? pages.key_boxes : pages.value_boxes,
                 panel * kStripBytes, row, filled);
      }
    }
  }
}

// FP8 pages go through the registers of a whole warpgroup, which widens them.
template <int kHeadSize>
__device__ void widen_pages(const QueryTile& tile, Shared<kHeadSize>& shared) {
  constexpr int kPieces = kHeadSize / 16;
  constexpr int kPasses = kPageTokens * kPieces / kWarpgroupSize;
  const int thread = threadIdx.x % kWarpgroupSize;
  const KvPages& pages = tile.attention.pages;
  StageCursor stage{Shared<kHeadSize>::kStages};
  size_t next_page = static_cast<size_t>(tile.page_row(tile.tile.first_key)) * kHeadSize;
  for (int key = tile.tile.first_key; key < tile.end_key; key += kPageTokens, stage.advance()) {
    const size_t page = next_page;
    next_page = static_cast<size_t>(tile.page_row(min(key + kPageTokens, tile.end_key - 1))) * kHeadSize;
#pragma unroll 1
    for (int side = 0; side < 2; ++side) {
      const uint8_t* stored = side == 0 ? pages.keys : pages.values;
      uint4 pieces[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        pieces[pass] = __ldcg(reinterpret_cast<const uint4*>(stored + page) + pass * kWarpgroupSize + thread);
      }
      if (128 * thread < kPageTokens * kHeadSize) prefetch_to_l2(stored + next_page + 128 * thread);
      shared.emptied[stage.index][side].wait(stage.parity ^ 1);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        store_widened<kStripBytes>(shared.pages[stage.index][side][thread % kPieces / 4],
                                   pass * (kWarpgroupSize / kPieces) + thread / kPieces, thread % 4 * 2,
                                   pieces[pass]);
      }
      fence_async_proxy();
      shared.filled[stage.index][side].arrive_as_warp();
    }
  }
}

// The queries stay in shared memory: ptxas 13.0 may overwrite a product's operand that is held in registers
// from one turn of a loop to the next.
template <int kHeadSize>
__device__ void attend_pages(const QueryTile& tile, Shared<kHeadSize>& shared) {
  constexpr int kPanels = Shared<kHeadSize>::kPanels;
  const int group = warp_index() / 4;
  const int thread = threadIdx.x % kWarpgroupSize;
  for (int query = thread / 8; query < kGroupQueries; query += kWarpgroupSize / 8) {
    const Bf16* source = tile.query_values(group * kGroupQueries + query) + thread % 8 * 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      copy_async_16(shared.queries[group][panel] + swizzled<kStripBytes>(query, thread % 8),
                    source + panel * kPanelColumns);
    }
    if (tile.attention.shape.has_gate && thread % 8 < kPanels)
      prefetch_to_l2(source + kHeadSize + thread % 8 * kPanelColumns);
  }
  commit_copies();
  wait_for_copies<0>();
  fence_async_proxy();
  group == 0 ? sync_some<1, kWarpgroupSize>() : sync_some<2, kWarpgroupSize>();

  RunningAttention<kHeadSize, kHeadSize> running(tile, 16 * warp_index());
  StageCursor stage{Shared<kHeadSize>::kStages};
  const uint64_t queries = describe_tile(shared.queries[group]);
  const int first_key = __shfl_sync(kAllLanes, tile.tile.first_key, 0);
  const int end_key = __shfl_sync(kAllLanes, tile.end_key, 0);
  for (int key = first_key; key < end_key; key += kPageTokens, stage.advance()) {
    float scores[kPageTokens / 8][4];
    const uint64_t keys = describe_tile(shared.pages[stage.index][0]);
    shared.filled[stage.index][0].wait(stage.parity);
    pin(scores);
    begin_products();
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      const int offset = k / 4 * sizeof(Panel) / 16 + k % 4 * 2;
      warpgroup_mma<WeightFormat::kBf16>(scores, queries + offset, keys + offset, k > 0);
    }
    commit_products();
    wait_for_products<0>();
    pin(scores);
    if (lane_index() == 0) shared.emptied[stage.index][0].arrive();

    running.weigh(scores, key);
    uint4 weights[kPageTokens / 16];
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) weights[k] = as_operand(scores, k);

    const uint64_t values = describe_tile(shared.pages[stage.index][1]);
    shared.filled[stage.index][1].wait(stage.parity);
    pin(running.output);
    begin_products();
#pragma unroll
    for (int k = 0; k < kPageTokens / 16; ++k) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        warpgroup_mma<true>(running.output, 8 * panel, weights[k],
                            values + panel * sizeof(Panel) / 16 + k * kStripBytes);
      }
    }
    commit_products();
    wait_for_products<0>();
    pin(running.output);
    if (lane_index() == 0) shared.emptied[stage.index][1].arrive();
  }
  running.write(tile, 0);
}

#endif

template <int kHeadSize, bool kIsFp8>
__global__ void __launch_bounds__(kThreads, 1) attention_kernel(const __grid_constant__ Attention attention) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  if (threadIdx.x < 2 * Shared<kHeadSize>::kStages) {
    shared.filled[threadIdx.x / 2][threadIdx.x % 2].init(kIsFp8 ? 4 : 1);
    shared.emptied[threadIdx.x / 2][threadIdx.x % 2].init(4 * kGroups);
    fence_async_proxy();
  }
  const QueryTile tile(attention, attention.step.long_tiles, kGroups * kGroupQueries);
  __syncthreads();
  wait_for_predecessor();
  if (warp_index() >= 4 * kGroups) {
    shrink_registers<kIsFp8 ? 72 : 24>();
    if constexpr (kIsFp8) {
      widen_pages(tile, shared);
    } else if (threadIdx.x == kGroups * kWarpgroupSize) {
      fetch_pages(tile, shared);
    }
  } else {
    grow_registers<kIsFp8 ? 216 : 240>();
    attend_pages(tile, shared);
  }
#endif
}

}  // namespace

void attend_long_tiles_on_hopper(const Gpu& gpu, const Attention& attention, int num_tiles) {
  with_head_layout(attention, [&](auto size, auto is_fp8) {
    constexpr int kHeadSize = decltype(size)::value;
    launch<attention_kernel<kHeadSize, decltype(is_fp8)::value>>(
        gpu, {dim3(num_tiles * attention.shape.num_kv_heads), kThreads, sizeof(Shared<kHeadSize>)},
        attention);
  });
}

}  // namespace qwick::cuda
