// The tower's attention on Hopper. Blocks persist from tile to tile, and one thread has the copy engine bring
// queries, keys and values. Three warpgroups of 64 queries share the tensor cores: with heads this small a
// softmax takes about as long as its two products, so each runs during the products of the other two.

#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/vision_attention.cuh"

namespace qwick::cuda {
namespace {

constexpr int kGroups = 3;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
constexpr int kGroupQueries = 64;
constexpr int kQueries = kGroups * kGroupQueries;
constexpr int kKeys = 128;
constexpr int kStages = 4;
constexpr int kQueryStages = 2;
static_assert(kQueries <= kMostTileQueries);

template <int kHeadSize>
struct Shared {
  // With heads of 72 the last keys' tenth cell is the values' first, so the two arrive together.
  struct Stage {
    char keys[kKeys * HeadLayout<kHeadSize>::kRowBytes];
    char values[kKeys * HeadLayout<kHeadSize>::kRowBytes];
  };

  Stage stages[kStages];
  char queries[kQueryStages][kQueries * HeadLayout<kHeadSize>::kQueryRowBytes];
  Barrier filled[kStages];
  Barrier emptied[kStages];
  Barrier queries_filled[kQueryStages];
  Barrier queries_emptied[kQueryStages];
};

#ifdef QWICK_HOPPER

template <int kBytes>
__device__ void copy_array(char (&shared)[kBytes], const void* global, Barrier& landed) {
  copy_bytes(shared, global, kBytes, landed);
}

// Describes cells that are `depth_step` cells apart along the sum, and `side_step` apart across it. Adding n
// moves it by 16 n bytes.
__device__ uint64_t describe_cells(const void* first, uint64_t depth_step, uint64_t side_step) {
  return (shared_address(first) >> 4 & 0x3fff) | depth_step * kCellBytes / 16 << 16 |
         side_step * kCellBytes / 16 << 32;
}

// output += weights (64 x 16, in registers) * values (16 x the head's size).
template <int kCells>
__device__ void add_values(float (&sums)[kCells][4], uint4 weights, uint64_t values) {
  if constexpr (kCells == 8) {
    warpgroup_mma<true>(sums, 0, weights, values);
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n72k16.f32.bf16.bf16 {" QWICK_NAMES_8
                 ",%32,%33,%34,%35}, {%36, %37, %38, %39}, %40, 1, 1, 1, 1;"
                 : QWICK_SUMS_8(0), QWICK_SUMS_1(8)
                 : "r"(weights.x), "r"(weights.y), "r"(weights.z), "r"(weights.w), "l"(values));
  }
}

// Turns gain 6% with heads of 72. With heads of 64 the powers take as long as the products, and turns lose
// 4%.
constexpr bool takes_turns(int num_cells) { return num_cells > 8; }

__device__ void wait_for_turn(int group) {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(2 * kWarpgroupSize) : "memory");
}

__device__ void give_turn(int group) {
  asm volatile("bar.arrive %0, %1;" ::"r"(1 + group), "n"(2 * kWarpgroupSize) : "memory");
}

// One turn at the tensor cores: output += weights * values, and scores = queries * keys for the next tile.
template <bool kHasValues, bool kHasKeys, int kCells>
__device__ void multiply(int group, float (&output)[kCells][4], const uint4 (&weights)[kKeys / 16],
                         const char* values, float (&scores)[kKeys / 8][4], uint64_t queries,
                         const char* keys) {
  if constexpr (kHasValues) pin(output);
  if constexpr (kHasKeys) pin(scores);
  if constexpr (takes_turns(kCells)) wait_for_turn(group);
  begin_products();
  if constexpr (kHasValues) {
    const uint64_t first = describe_cells(values, kCells, 1);
#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k)
      add_values(output, weights[k], first + k * 2 * kCells * kCellBytes / 16);
  }
  if constexpr (kHasKeys) {
    const uint64_t first = describe_cells(keys, 1, kCells);
#pragma unroll
    for (int cell = 0; cell < kCells; cell += 2) {
      const int offset = cell * kCellBytes / 16;
      warpgroup_mma<WeightFormat::kBf16>(scores, queries + offset, first + offset, cell > 0);
    }
  }
  commit_products();
  if constexpr (takes_turns(kCells)) give_turn((group + 1) % kGroups);
  wait_for_products<0>();
  if constexpr (kHasValues) pin(output);
  if constexpr (kHasKeys) pin(scores);
}

// Subtracting the largest score only keeps weights within floating point's range, and the card's power limit
// makes every instruction count. So this takes 2^score as it is. If a sum nears either end of the range, it
// fails and changes nothing but `weights`.
__device__ bool try_weighing(const float (&scores)[kKeys / 8][4], RunningSoftmax& softmax,
                             uint4 (&weights)[kKeys / 16]) {
  float sums[2] = {softmax.sums[0], softmax.sums[1]};
#pragma unroll
  for (int k = 0; k < kKeys / 16; ++k) {
    float powers[2][4];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      sums[i % 4 / 2] += powers[i / 4][i % 4] = fast_exp2(scores[2 * k + i / 4][i % 4]);
    weights[k] = as_operand(powers, 0);
  }
  if (__any_sync(kAllLanes, sums[0] + sums[1] > 0x1p100F || fminf(sums[0], sums[1]) < 0x1p-80F)) return false;
  softmax = {.largest = {0, 0}, .sums = {sums[0], sums[1]}};
  return true;
}

template <int kHeadSize>
__device__ void fetch_tiles(const VisionAttention& attention, int num_tiles, Shared<kHeadSize>& shared) {
  StageCursor stage{kStages};
  StageCursor query_stage{kQueryStages};
  for (int index = blockIdx.x; index < num_tiles; index += gridDim.x, query_stage.advance()) {
    const PatchTile tile(attention, index, kQueries);
    Barrier& queries_filled = shared.queries_filled[query_stage.index];
    shared.queries_emptied[query_stage.index].wait(query_stage.parity ^ 1);
    queries_filled.arrive_expecting(sizeof(shared.queries[0]));
    copy_array(shared.queries[query_stage.index], attention.heads.queries.at(tile.head, tile.first_query_row),
               queries_filled);
    for (int key = tile.first_key_row(); key < tile.end_key; key += kKeys, stage.advance()) {
      Barrier& filled = shared.filled[stage.index];
      shared.emptied[stage.index].wait(stage.parity ^ 1);
      filled.arrive_expecting(sizeof(shared.stages[0]));
      copy_array(shared.stages[stage.index].keys, attention.heads.keys.at(tile.head, key), filled);
      copy_array(shared.stages[stage.index].values, attention.heads.values.at(tile.head, key), filled);
    }
  }
}

template <int kHeadSize>
__device__ void attend_tiles(const VisionAttention& attention, int num_tiles, Shared<kHeadSize>& shared) {
  using Head = HeadLayout<kHeadSize>;
  const int warp = warp_index();
  const int group = warp / 4;
  if (takes_turns(Head::kCells) && group == kGroups - 1) give_turn(0);
  StageCursor stage{kStages};
  StageCursor query_stage{kQueryStages};
  for (int index = blockIdx.x; index < num_tiles; index += gridDim.x, query_stage.advance()) {
    const PatchTile tile(attention, index, kQueries);
    const uint64_t queries =
        describe_cells(shared.queries[query_stage.index] + group * kGroupQueries * Head::kQueryRowBytes, 1,
                       Head::kQueryCells);
    float scores[kKeys / 8][4];
    uint4 weights[kKeys / 16];
    float output[Head::kCells][4] = {};
    shared.queries_filled[query_stage.index].wait(query_stage.parity);
    shared.filled[stage.index].wait(stage.parity);
    multiply<false, true>(group, output, weights, nullptr, scores, queries, shared.stages[stage.index].keys);
    RunningSoftmax softmax;
    bool is_in_range = true;
    for (int key = tile.first_key_row();; key += kKeys) {
      tile.mask(scores, key);
      is_in_range = is_in_range && try_weighing(scores, softmax, weights);
      if (!is_in_range) {
        softmax.weigh(scores, 1, output);
#pragma unroll
        for (int k = 0; k < kKeys / 16; ++k) weights[k] = as_operand(scores, k);
      }
      if (key + kKeys >= tile.end_key) break;
      const int weighed = stage.index;
      stage.advance();
      shared.filled[stage.index].wait(stage.parity);
      multiply<true, true>(group, output, weights, shared.stages[weighed].values, scores, queries,
                           shared.stages[stage.index].keys);
      if (lane_index() == 0) shared.emptied[weighed].arrive();
    }
    multiply<true, false>(group, output, weights, shared.stages[stage.index].values, scores, queries,
                          nullptr);
    if (lane_index() == 0) {
      shared.emptied[stage.index].arrive();
      shared.queries_emptied[query_stage.index].arrive();
    }
    stage.advance();
    tile.write(output, softmax, 16 * warp, attention);
  }
  if (takes_turns(Head::kCells) && group == 0) wait_for_turn(0);
}

#endif

template <int kHeadSize>
__global__ void __launch_bounds__(kThreads, 1)
    patch_attention_kernel(const __grid_constant__ VisionAttention attention, int num_tiles) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(128) char memory[];
  auto& shared = *reinterpret_cast<Shared<kHeadSize>*>(memory);
  release_successor();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(1);
    shared.emptied[threadIdx.x].init(4 * kGroups);
    if (threadIdx.x < kQueryStages) {
      shared.queries_filled[threadIdx.x].init(1);
      shared.queries_emptied[threadIdx.x].init(4 * kGroups);
    }
    fence_async_proxy();
  }
  __syncthreads();
  wait_for_predecessor();
  if (warp_index() >= 4 * kGroups) {
    shrink_registers<32>();
    if (threadIdx.x == kGroups * kWarpgroupSize) fetch_tiles<kHeadSize>(attention, num_tiles, shared);
  } else {
    grow_registers<160>();
    attend_tiles<kHeadSize>(attention, num_tiles, shared);
  }
#endif
}

}  // namespace

void attend_patches_on_hopper(const Gpu& gpu, const VisionAttention& attention) {
  const int num_tiles = attention.num_tiles(kQueries);
  with_head_size(attention.heads, [&](auto size) {
    constexpr int kHeadSize = decltype(size)::value;
    launch<patch_attention_kernel<kHeadSize>>(
        gpu, {dim3(std::min(num_tiles, gpu.num_sms)), kThreads, sizeof(Shared<kHeadSize>)}, attention,
        num_tiles);
  });
}

}  // namespace qwick::cuda
