#pragma once

// Hopper's copy engine and warpgroup products. Kernels that use them are empty on other targets.

#include <cuda.h>

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/matrix.h"

#if !defined(__CUDA_ARCH__) || defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define QWICK_HOPPER 1
#else
#pragma nv_diag_suppress declared_but_not_referenced  // what only the kernels' bodies use
#endif

namespace qwick::cuda {

constexpr int kWarpgroupSize = 128;

// Orders ordinary writes to shared memory before reads by the tensor cores or the copy engine.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Picks one lane of a whole warp. The compiler then knows that the copy engine's operands are uniform.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Once for the warp, at this barrier in each of the cluster's blocks.
__device__ inline void arrive_in_cluster(Barrier& barrier, int num_blocks) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred p;\n.reg .b32 at;\nsetp.lt.s32 p, %1, %2;\n@p mapa.shared::cluster.u32 at, %0, %1;\n"
      "@p mbarrier.arrive.shared::cluster.b64 _, [at];\n}" ::"r"(barrier.address()),
      "r"(lane_index()), "r"(num_blocks)
      : "memory");
}

__device__ inline uint64_t cache_policy(bool is_read_once) {
  uint64_t usual;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(usual));
  return is_read_once ? streaming_policy() : usual;
}

// Copies the map's box at (byte column, row) into a swizzled tile.
__device__ inline void copy_box(void* shared, const CUtensorMap& map, int byte_column, int row,
                                Barrier& landed, uint64_t policy = cache_policy(false)) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte_column), "r"(row), "r"(landed.address()), "l"(policy)
      : "memory");
}

// The same, to the same place in both blocks of a pair.
__device__ inline void copy_box_to_pair(void* shared, const CUtensorMap& map, int byte_column, int row,
                                        Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(byte_column), "r"(row), "r"(landed.address()), "h"(uint16_t{3})
      : "memory");
}

// An operand's rows, in tiles. A short last one has a map of its own: see padded_rows.
struct RowBoxes {
  RowBoxes() = default;
  RowBoxes(Rows<uint8_t> bytes, int num_rows, int tile_rows)
      : tile_rows(tile_rows),
        whole(describe_boxes(bytes.values, num_rows, bytes.stride, tile_rows)),
        last(describe_boxes(bytes.values, num_rows, bytes.stride, (num_rows - 1) % tile_rows + 1)) {}

  __device__ const CUtensorMap& of(int num_rows) const { return num_rows == tile_rows ? whole : last; }

  int tile_rows = 0;
  CUtensorMap whole{};
  CUtensorMap last{};
};

__device__ inline void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// In 16-byte pieces.
__device__ inline void copy_bytes(void* shared, const void* global, int bytes, Barrier& landed,
                                  uint64_t policy = cache_policy(false)) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(landed.address()), "l"(policy)
      : "memory");
}

// The reverse of load_matrices_transposed.
__device__ inline void store_matrices_transposed(void* row, uint4 m) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),
      "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
      : "memory");
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Describes a swizzled tile of 128-byte rows, on a 1,024-byte boundary. Adding n moves it by 16 n bytes.
__device__ inline uint64_t describe_tile(const void* tile) {
  return (shared_address(tile) >> 4 & 0x3fff) | 1ULL << 16 | 64ULL << 32 | 1ULL << 62;
}

// The same for a whole warp, in a way that the compiler cannot repeat inside a loop.
__device__ inline uint64_t describe_uniform_tile(const void* tile) {
  const uint64_t description = describe_tile(tile);
  return description >> 32 << 32 | static_cast<uint32_t>(uniform(static_cast<int>(description)));
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of `sums` across the start or the end of products that write them.
template <int kFragments>
__device__ void pin(float (&sums)[kFragments][4]) {
#pragma unroll
  for (auto& fragment : sums) {
    asm volatile("" : "+f"(fragment[0]), "+f"(fragment[1]), "+f"(fragment[2]), "+f"(fragment[3])::"memory");
  }
}

template <int kCount>
__device__ void pin(uint4 (&operands)[kCount]) {
#pragma unroll
  for (uint4& four : operands)
    asm volatile("" : "+r"(four.x), "+r"(four.y), "+r"(four.z), "+r"(four.w)::"memory");
}

#define QWICK_SUMS_1(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define QWICK_SUMS_4(i) QWICK_SUMS_1(i), QWICK_SUMS_1(i + 1), QWICK_SUMS_1(i + 2), QWICK_SUMS_1(i + 3)
#define QWICK_SUMS_8(i) QWICK_SUMS_4(i), QWICK_SUMS_4(i + 4)
#define QWICK_SUMS_16(i) QWICK_SUMS_8(i), QWICK_SUMS_8(i + 8)
#define QWICK_NAMES_4 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define QWICK_NAMES_8 QWICK_NAMES_4 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define QWICK_NAMES_16                                               \
  QWICK_NAMES_8                                                      \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// sums (64 x 8 kFragments) = a * b^T, plus what they held if `accumulates`, over 32 bytes of each row. Warp w
// of the warpgroup holds rows 16 w to 16 w + 15, as fragments.
template <WeightFormat kFormat, int kFragments>
__device__ void warpgroup_mma(float (&sums)[kFragments][4], uint64_t a, uint64_t b, bool accumulates) {
#define QWICK_WGMMA(fragments, n, operands, flag, types, layouts)                                         \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " flag ", 0;\nwgmma.mma_async.sync.aligned.m64n" n types \
               " {" QWICK_NAMES_##fragments "}, " operands ", p, 1, 1" layouts ";\n}"                     \
               : QWICK_SUMS_##fragments(0)                                                                \
               : "l"(a), "l"(b), "r"(static_cast<int>(accumulates)))
#define QWICK_WGMMA_ANY_WIDTH(types, layouts)                  \
  if constexpr (kFragments == 4) {                             \
    QWICK_WGMMA(4, "32", "%16, %17", "%18", types, layouts);   \
  } else if constexpr (kFragments == 8) {                      \
    QWICK_WGMMA(8, "64", "%32, %33", "%34", types, layouts);   \
  } else {                                                     \
    static_assert(kFragments == 16);                           \
    QWICK_WGMMA(16, "128", "%64, %65", "%66", types, layouts); \
  }
  if constexpr (kFormat == WeightFormat::kFp8Block) {
    QWICK_WGMMA_ANY_WIDTH("k32.f32.e4m3.e4m3", "")
  } else if constexpr (kFormat == WeightFormat::kF16) {
    QWICK_WGMMA_ANY_WIDTH("k16.f32.f16.f16", ", 0, 0")
  } else {
    QWICK_WGMMA_ANY_WIDTH("k16.f32.bf16.bf16", ", 0, 0")
  }
#undef QWICK_WGMMA_ANY_WIDTH
#undef QWICK_WGMMA
}

// The same in BF16 for fragments [first, first + 8) of `sums`, where `a` is 64 x 16 in registers. `b` is 64 x
// 16, or 16 x 64 if transposed.
template <bool kIsTransposed, int kFragments>
__device__ void warpgroup_mma(float (&sums)[kFragments][4], int first, uint4 a, uint64_t b,
                              bool accumulates = true) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.b32 p, %37, 0;\nwgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{" QWICK_NAMES_8 "}, {%32, %33, %34, %35}, %36, p, 1, 1, %38;\n}"
      : QWICK_SUMS_8(first)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(static_cast<int>(accumulates)),
        "n"(static_cast<int>(kIsTransposed)));
}

}  // namespace qwick::cuda
