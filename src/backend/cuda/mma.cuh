#pragma once

// Asynchronous copies and warp-wide tensor-core products, for every card from sm_80 on.
//
// A warp holds a 16 x 8 FP32 fragment as four values a lane: with g = lane / 4 and t = lane % 4, they are
// (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).

#include "backend/cuda/kernel.cuh"
#include "quant/weight_format.h"

namespace qwick::cuda {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Writes zeros, and reads nothing, unless `is_valid`.
__device__ inline void copy_async_16(void* shared, const void* global, bool is_valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(is_valid ? 16 : 0)
               : "memory");
}

// For bytes that are read once a step. L2 drops them first, and so keeps code and activations.
__device__ inline uint64_t streaming_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Where `shared` has a part that all lanes share, ptxas 13.0 may make an illegal instruction of this: it
// shows as desc[UR1].
__device__ inline void stream_async_16(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "l"(streaming_policy())
               : "memory");
}

__device__ inline void copy_async_4(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// `num_threads` threads, of which this is number `thread`, copy whole 16-byte pieces.
__device__ inline void copy_async(void* shared, const void* global, int bytes, int thread, int num_threads) {
#pragma unroll 1
  for (int at = thread * 16; at < bytes; at += num_threads * 16) {
    copy_async_16(static_cast<char*>(shared) + at, static_cast<const char*>(global) + at);
  }
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups but the last kPending.
template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where 16-byte piece `piece` of a row lies in a tile whose eight neighbouring rows share no bank.
template <int kRowBytes>
__device__ int swizzled(int row, int piece) {
  return row * kRowBytes + (piece ^ (row & 7 & (kRowBytes / 16 - 1))) * 16;
}

// Four 8 x 8 matrices of 16-bit values; lane i names row i % 8 of matrix i / 8.
__device__ inline uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ inline uint4 load_matrices_transposed(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

__device__ inline uint32_t transpose_matrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// These load 16 x 16 block (row_block, column_block) of a swizzled tile of 16-bit values, as an operand.
// A, from a tile that is [m, k]:
template <int kRowBytes>
__device__ uint4 load_a(const char* tile, int row_block, int column_block) {
  const int lane = lane_index();
  return load_matrices(tile + swizzled<kRowBytes>(row_block * 16 + lane % 16, column_block * 2 + lane / 16));
}

// B, from a tile that is [n, k]:
template <int kRowBytes>
__device__ uint4 load_b(const char* tile, int row_block, int column_block) {
  const int lane = lane_index();
  return load_matrices(
      tile + swizzled<kRowBytes>(row_block * 16 + lane % 8 + lane / 16 * 8, column_block * 2 + lane / 8 % 2));
}

// B, from a tile that is [k, n]:
template <int kRowBytes>
__device__ uint4 load_b_transposed(const char* tile, int row_block, int column_block) {
  const int lane = lane_index();
  return load_matrices_transposed(
      tile + swizzled<kRowBytes>(row_block * 16 + lane % 16, column_block * 2 + lane / 16));
}

// sum += a (16 x 16) * b (16 x 8).
template <WeightFormat kFormat = WeightFormat::kBf16>
__device__ void mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define QWICK_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kFormat == WeightFormat::kF16) {
    QWICK_MMA("f16");
  } else {
    QWICK_MMA("bf16");
  }
#undef QWICK_MMA
}

// Fragments 2 * block and 2 * block + 1 of `sums` += a (16 x 16) * b (16 x 16).
template <WeightFormat kFormat = WeightFormat::kBf16, int kFragments>
__device__ void mma_block(float (&sums)[kFragments][4], int block, uint4 a, uint4 b) {
  mma<kFormat>(sums[2 * block], a, b.x, b.y);
  mma<kFormat>(sums[2 * block + 1], a, b.z, b.w);
}

// The same two fragments, as the BF16 A operand of a further product.
template <int kFragments>
__device__ uint4 as_operand(const float (&sums)[kFragments][4], int block) {
  const float(&left)[4] = sums[2 * block];
  const float(&right)[4] = sums[2 * block + 1];
  return {pack_bf16(left[0], left[1]), pack_bf16(left[2], left[3]), pack_bf16(right[0], right[1]),
          pack_bf16(right[2], right[3])};
}

// Four FP8 values as two pairs of BF16, each 1 / kFp8Rebias of its value. Moving the bits leaves the
// exponent's bias wrong; correcting the sum costs less than correcting each weight. Tensor cores keep
// subnormal values, so the sum's last place is 2^-29 once corrected.
constexpr float kFp8Rebias = 0x1p120F;

__device__ inline uint2 widen_fp8(uint32_t four) {
  uint2 pairs;  // each byte, extended by its sign
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(pairs.x) : "r"(four));
  asm("prmt.b32 %0, %1, 0, 0xb3a2;" : "=r"(pairs.y) : "r"(four));
  return {(pairs.x << 4) & 0x87f087f0U, (pairs.y << 4) & 0x87f087f0U};
}

}  // namespace qwick::cuda
