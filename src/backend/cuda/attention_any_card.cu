// Attention on warp-wide products: for short sequences on every card, and for long ones where there is no
// Hopper.

#include "backend/cuda/attention_tile.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStageKeys = kShortStageKeys;
constexpr int kStages = 2;

template <int kHeadSize, int kQueries>
struct Shared {
  static constexpr int kRowBytes = kHeadSize * sizeof(Bf16);

  char queries[kQueries * kRowBytes];
  // Keys, then values. FP8 ones arrive in the two halves of the second stage, and are widened into the first.
  char tiles[2][kStages][kStageKeys * kRowBytes];
};

// With 64 queries each warp has its own. With 16, all warps work out the same weights and share out the
// columns: memory is the limit there, and this leaves nothing to merge.
template <int kHeadSize, int kQueries, bool kIsFp8>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Attention attention) {
  constexpr bool kIsShort = kQueries == kShortTileQueries;
  constexpr int kColumns = kIsShort ? kHeadSize / kWarps : kHeadSize;
  constexpr int kRowBytes = Shared<kHeadSize, kQueries>::kRowBytes;
  constexpr int kPieces = kRowBytes / 16;
  constexpr int kRowsAPass = kThreads / kPieces;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize, kQueries>*>(memory);
  release_successor();
  if (kIsShort && blockIdx.x >= attention.step.counts->short_tiles * attention.shape.num_kv_heads) {
    if (blockIdx.x == 0) wait_for_predecessor();
    return;
  }
  const QueryTile tile(attention, kIsShort ? attention.step.short_tiles : attention.step.long_tiles,
                       kQueries);
  const int piece = threadIdx.x % kPieces;

  const auto page_row = [&](int first_key) {
    return first_key < tile.end_key ? tile.page_row(first_key) : 0;
  };
  constexpr int kStoredBytes = kIsFp8 ? kHeadSize : kRowBytes;
  const auto for_own_pieces = [&](int stage, auto visit) {
    constexpr int kStoredPieces = kStoredBytes / 16;
#pragma unroll
    for (int pass = 0; pass < kStageKeys * kStoredPieces / kThreads; ++pass) {
      const int row = pass * (kThreads / kStoredPieces) + threadIdx.x / kStoredPieces;
      const int own = threadIdx.x % kStoredPieces;
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        visit(side, row, own,
              kIsFp8 ? shared.tiles[side][1] + (stage * kStageKeys + row) * kStoredBytes + 16 * own
                     : shared.tiles[side][stage] + swizzled<kRowBytes>(row, own));
      }
    }
  };
  const auto request = [&](int first_key, int first_page_row, int stage) {
    if (first_key < tile.end_key) {
      const size_t first = static_cast<size_t>(first_page_row + first_key % kPageTokens) * kStoredBytes;
      for_own_pieces(stage, [&](int side, int row, int own, char* to) {
        const uint8_t* from = (side == 0 ? attention.pages.keys : attention.pages.values) + first;
        copy_async_16(to, from + row * kStoredBytes + 16 * own, first_key + row < tile.end_key);
      });
    }
    commit_copies();
  };

  // Keys of earlier steps can be fetched before the wait.
  const int first_key = tile.tile.first_key;
  const int first_page_rows[kStages] = {page_row(first_key), page_row(first_key + kStageKeys)};
  const int query_block = kIsShort ? 0 : warp_index();
  const int first_column = kIsShort ? warp_index() * kColumns : 0;
  RunningAttention<kHeadSize, kColumns> running(tile, 16 * query_block);
  if (first_key + kStages * kStageKeys > tile.sequence.position) wait_for_predecessor();
#pragma unroll
  for (int stage = 0; stage < kStages; ++stage)
    request(first_key + stage * kStageKeys, first_page_rows[stage], stage);
  wait_for_predecessor();
  for (int query = threadIdx.x / kPieces; query < kQueries; query += kRowsAPass) {
    copy_async_16(shared.queries + swizzled<kRowBytes>(query, piece), tile.query_values(query) + 8 * piece);
  }
  commit_copies();
  wait_for_copies<0>();

  for (int key = first_key, stage = 0; key < tile.end_key; key += kStageKeys, stage ^= 1) {
    const int later_key = key + kStages * kStageKeys;
    const int later_page_row = page_row(later_key);
    wait_for_copies<kStages - 1>();
    if constexpr (kIsFp8) {
      for_own_pieces(stage, [&](int side, int row, int piece, const char* arrived) {
        store_widened<kRowBytes>(shared.tiles[side][0], row, 2 * piece, load_as<uint4>(arrived));
      });
      request(later_key, later_page_row, stage);
    }
    __syncthreads();
    float scores[kStageKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < kHeadSize / 16; ++k) {
      const uint4 queries = load_a<kRowBytes>(shared.queries, query_block, k);
#pragma unroll
      for (int block = 0; block < kStageKeys / 16; ++block) {
        mma_block(scores, block, queries, load_b<kRowBytes>(shared.tiles[0][kIsFp8 ? 0 : stage], block, k));
      }
    }
    running.weigh(scores, key);
#pragma unroll
    for (int k = 0; k < kStageKeys / 16; ++k) {
      const uint4 weights = as_operand(scores, k);
#pragma unroll
      for (int block = 0; block < kColumns / 16; ++block) {
        mma_block(
            running.output, block, weights,
            load_b_transposed<kRowBytes>(shared.tiles[1][kIsFp8 ? 0 : stage], k, first_column / 16 + block));
      }
    }
    __syncthreads();
    if constexpr (!kIsFp8) request(later_key, later_page_row, stage);
  }
  running.write(tile, first_column);
}

template <int kQueries>
void attend(const Gpu& gpu, const Attention& attention, int num_tiles) {
  with_head_layout(attention, [&](auto size, auto is_fp8) {
    constexpr int kHeadSize = decltype(size)::value;
    launch<attention_kernel<kHeadSize, kQueries, decltype(is_fp8)::value>>(
        gpu, {dim3(num_tiles * attention.shape.num_kv_heads), kThreads, sizeof(Shared<kHeadSize, kQueries>)},
        attention);
  });
}

}  // namespace

void attend_short_tiles(const Gpu& gpu, const Attention& attention, int num_tiles) {
  attend<kShortTileQueries>(gpu, attention, num_tiles);
}

void attend_long_tiles_on_any_card(const Gpu& gpu, const Attention& attention, int num_tiles) {
  attend<16 * kWarps>(gpu, attention, num_tiles);
}

}  // namespace qwick::cuda
