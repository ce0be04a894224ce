// The chunked scan on warp-wide products.

#include <algorithm>
#include <utility>

#include "backend/cuda/delta_scan.cuh"

namespace qwick::cuda {
namespace scan {
namespace {

constexpr int kScanWarps = 2;
constexpr int kFetchWarps = 2;
constexpr int kThreads = (kScanWarps + kFetchWarps) * kWarpSize;
constexpr int kBlocksAHead = kDeltaHeadSize / (16 * kScanWarps);

struct Stage {
  ChunkKeys keys;
  ChunkMixing mixing;
  WarpValues values[kScanWarps];
};

__device__ void scan_chunk(const Stage& stage, int warp, State& state, ByToken& output) {
  const int lane = lane_index();
  ByToken recalled = {};
#pragma unroll
  for (int k = 0; k < kKeyBlocks; ++k) {
    const uint4 operand = as_operand(state, k);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      mma_block(recalled, block, operand, load_b<kStripBytes>(stage.keys.keys[k / 4], block, k % 4));
      mma_block(output, block, operand, load_b<kStripBytes>(stage.keys.queries[k / 4], block, k % 4));
    }
  }
  const TokenFactors from_start(stage.mixing.decays.from_start);
  from_start.scale(output);

  ByToken corrected = {};
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
    const uint4 errors = from_start.errors(load_values(stage.values[warp], k), recalled, k);
#pragma unroll
    for (int block = k; block < kTokenBlocks; ++block) {
      mma_block(corrected, block, errors,
                load_matrices_transposed(&stage.mixing.solver[ChunkMixing::block(block, k)][lane]));
    }
  }
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
    const uint4 operand = as_operand(corrected, k);
#pragma unroll
    for (int block = k; block < kTokenBlocks; ++block) {
      const uint4 weights = load_matrices(&stage.mixing.attention[ChunkMixing::block(block, k)][lane]);
      mma_block(output, block, operand, {weights.x, weights.z, weights.y, weights.w});
    }
  }

  const TokenFactors to_end(stage.mixing.decays.to_end);
  scale(state, stage.mixing.decays.from_start[kChunkTokens - 1]);
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
    const uint4 operand = to_end.operand(corrected, k);
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      mma_block(state, block, operand,
                load_b_transposed<kStripBytes>(stage.keys.keys[block / 4], k, block % 4));
    }
  }
}

// Without the branch that the compiler would make.
__device__ void store_if(bool wanted, void* address, uint32_t value) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %2, 0;\n@p st.global.b32 [%0], %1;\n}" ::"l"(address),
               "r"(value), "r"(static_cast<int>(wanted))
               : "memory");
}

// There is room for only one chunk ahead in shared memory, which is too little to hide a trip to main memory.
template <int kBytes>
__device__ void prefetch(const void* global, int part, int num_parts) {
  const int own = part * kFetchWarps * kWarpSize + threadIdx.x - kScanWarps * kWarpSize;
  for (int at = own * 128; at < kBytes; at += num_parts * kFetchWarps * kWarpSize * 128) {
    prefetch_to_l2(static_cast<const char*>(global) + at);
  }
}

template <int kBytes>
__device__ void fetch(void* shared, const void* global) {
  constexpr int kPassBytes = kFetchWarps * kWarpSize * 16;
  const int own = (threadIdx.x - kScanWarps * kWarpSize) * 16;
#pragma unroll
  for (int at = 0; at < kBytes; at += kPassBytes) {
    if (at + kPassBytes <= kBytes || at + own < kBytes) {
      copy_async_16(static_cast<char*>(shared) + at + own, static_cast<const char*>(global) + at + own);
    }
  }
}

__global__ void __launch_bounds__(kThreads)
    scan_kernel(const __grid_constant__ DeltaRule rule, const __grid_constant__ ScanRound round) {
  extern __shared__ __align__(128) char memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  release_successor();
  const Track track(rule, round, blockIdx.x / kBlocksAHead);
  const int part = blockIdx.x % kBlocksAHead;
  const int warp = warp_index();
  const int lane = lane_index();
  const bool fetches = warp >= kScanWarps;
  const int first_value = 16 * (part * kScanWarps + warp);
  wait_for_predecessor();

  const auto request = [&](int chunk) {
    Stage& stage = stages[chunk % 2];
    fetch<sizeof(ChunkKeys)>(&stage.keys, &track.keys(chunk));
    fetch<sizeof(ChunkMixing)>(&stage.mixing, &track.mixing(chunk));
    fetch<sizeof(stage.values)>(stage.values, track.values(chunk).values[part * kScanWarps]);
    commit_copies();
    if (const int later = chunk + 2; later < track.num_chunks) {
      prefetch<sizeof(ChunkKeys)>(&track.keys(later), part, kBlocksAHead);
      prefetch<sizeof(ChunkMixing)>(&track.mixing(later), part, kBlocksAHead);
      prefetch<sizeof(stage.values)>(track.values(later).values[part * kScanWarps], 0, 1);
    }
    wait_for_copies<0>();
  };
  State state = {};
  fetches ? request(0) : track.load_state(state, first_value);

  for (int chunk = 0; chunk < track.num_chunks; ++chunk) {
    __syncthreads();
    if (fetches) {
      if (chunk + 1 < track.num_chunks) request(chunk + 1);
      continue;
    }
    const ScanChunk planned = track.chunks[chunk];
    ByToken output = {};
    scan_chunk(stages[chunk % 2], warp, state, output);

    Bf16* out = rule.out[track.sequence.first_row + planned.first_token + lane / 4] +
                track.head * kDeltaHeadSize + first_value + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < kChunkTokens / 8; ++i, out += 8 * rule.out.stride) {
      const uint32_t low = transpose_matrix(pack_bf16(output[i][0], output[i][1]));
      const uint32_t high = transpose_matrix(pack_bf16(output[i][2], output[i][3]));
      store_if(lane / 4 + 8 * i < planned.num_tokens, out, low);
      store_if(lane / 4 + 8 * i < planned.num_tokens, out + 8, high);
    }
    track.keep_state(state, first_value, chunk, planned.snapshot_slot);
  }
}

}  // namespace
}  // namespace scan

void scan_chunks_on_any_card(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round) {
  using namespace scan;
  const dim3 grid(rule.shape.num_value_heads * kBlocksAHead, round.sequences.count);
  const int least_bytes =
      std::cmp_less_equal(grid.x * grid.y, gpu.num_sms) ? gpu.exclusive_shared_bytes() : 0;
  launch<scan_kernel>(gpu, {grid, kThreads, std::max<int>(2 * sizeof(Stage), least_bytes)}, rule, round);
}

}  // namespace qwick::cuda
