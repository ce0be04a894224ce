// The tower's attention on warp-wide products. A warp has 32 queries, so each key that it loads is used
// twice.

#include "backend/cuda/vision_attention.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocks = 2;  // of 16 queries, in a warp
constexpr int kQueries = 16 * kBlocks * kWarps;
constexpr int kKeys = 64;
static_assert(kQueries <= kMostTileQueries);

// A lane's row, for loading four cells. The last cell of a row stands in for any past it.
template <int kCells>
__device__ const char* own_row(const char* tile, int cell_row, int cell) {
  return tile + (cell_row * kCells + min(cell, kCells - 1)) * kCellBytes + lane_index() % 8 * 16;
}

template <int kHeadSize>
struct Shared {
  char queries[kQueries * HeadLayout<kHeadSize>::kQueryRowBytes];
  char keys[2][kKeys * HeadLayout<kHeadSize>::kRowBytes];
  char values[2][kKeys * HeadLayout<kHeadSize>::kRowBytes];
};

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads)
    patch_attention_kernel(const __grid_constant__ VisionAttention attention) {
  using Head = HeadLayout<kHeadSize>;
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  wait_for_predecessor();
  const PatchTile tile(attention, blockIdx.x, kQueries);
  const auto fetch = [&](auto& to, const PackedHeads& from, int row) {
    copy_async(to, from.at(tile.head, row), sizeof(to), threadIdx.x, kThreads);
  };
  const auto request = [&](int key, int stage) {
    fetch(shared.keys[stage], attention.heads.keys, key);
    fetch(shared.values[stage], attention.heads.values, key);
    commit_copies();
  };
  fetch(shared.queries, attention.heads.queries, tile.first_query_row);
  request(tile.first_key_row(), 0);

  const int first_block = kBlocks * warp_index();
  const int low = lane_index() / 8 % 2;
  const int high = lane_index() / 16;
  RunningSoftmax softmax[kBlocks];
  float output[kBlocks][Head::kCells][4] = {};
  for (int key = tile.first_key_row(), stage = 0; key < tile.end_key; key += kKeys, stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    if (key + kKeys < tile.end_key) request(key + kKeys, stage ^ 1);
    float scores[kBlocks][kKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < Head::kQueryCells / 2; ++k) {
      uint4 queries[kBlocks];
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        queries[i] = load_matrices(
            own_row<Head::kQueryCells>(shared.queries, 2 * (first_block + i) + low, 2 * k + high));
      }
#pragma unroll
      for (int block = 0; block < kKeys / 16; ++block) {
        const uint4 keys =
            load_matrices(own_row<Head::kCells>(shared.keys[stage], 2 * block + high, 2 * k + low));
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) mma_block(scores[i], block, queries[i], keys);
      }
    }
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      tile.mask(scores[i], key);
      softmax[i].weigh(scores[i], 1, output[i]);
    }
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
      for (int cell = 0; cell < Head::kCells; cell += 2) {
        const uint4 values =
            load_matrices_transposed(own_row<Head::kCells>(shared.values[stage], 2 * k + low, cell + high));
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          const uint4 weights = as_operand(scores[i], k);
          mma(output[i][cell], weights, values.x, values.y);
          if (cell + 1 < Head::kCells) mma(output[i][cell + 1], weights, values.z, values.w);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kBlocks; ++i) tile.write(output[i], softmax[i], 16 * (first_block + i), attention);
}

}  // namespace

void attend_patches_on_any_card(const Gpu& gpu, const VisionAttention& attention) {
  with_head_size(attention.heads, [&](auto size) {
    constexpr int kHeadSize = decltype(size)::value;
    launch<patch_attention_kernel<kHeadSize>>(
        gpu, {dim3(attention.num_tiles(kQueries)), kThreads, sizeof(Shared<kHeadSize>)}, attention);
  });
}

}  // namespace qwick::cuda
