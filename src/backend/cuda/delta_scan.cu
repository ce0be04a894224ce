// The part of the chunked delta rule that must go chunk by chunk. Values do not mix, so a warp carries 16 of
// a head's values through the whole sequence on its own. Everything is transposed, with values down the rows:
// each product's result is then the next one's operand, and never leaves the registers.

#include <algorithm>
#include <utility>

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda {
namespace {

constexpr int kScanWarps = 2;
constexpr int kFetchWarps = 2;
constexpr int kThreads = (kScanWarps + kFetchWarps) * kWarpSize;
constexpr int kBlocksAHead = kDeltaHeadSize / (16 * kScanWarps);
constexpr int kRowBytes = kDeltaHeadSize * sizeof(Bf16);
constexpr int kTokenBlocks = kChunkTokens / 16;
constexpr int kKeyBlocks = kDeltaHeadSize / 16;

struct Stage {
  ChunkKeys keys;
  ChunkMixing mixing;
  Bf16 values[kScanWarps][kChunkTokens][16];
};

using State = float[kDeltaHeadSize / 8][4];  // [value, key]
using ByToken = float[kChunkTokens / 8][4];  // [value, token]

__device__ void scale_by_token(ByToken& sums, const float* factors) {
#pragma unroll
  for (int fragment = 0; fragment < kChunkTokens / 8; ++fragment) {
    const float2 pair = load_as<float2>(factors + 8 * fragment + 2 * (lane_index() % 4));
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[fragment][i] *= i % 2 == 0 ? pair.x : pair.y;
  }
}

__device__ void scan_chunk(const Stage& stage, int warp, State& state, ByToken& output) {
  const int lane = lane_index();
  ByToken recalled = {};
#pragma unroll
  for (int k = 0; k < kKeyBlocks; ++k) {
    const uint4 operand = as_operand(state, k);
#pragma unroll
    for (int block = 0; block < kTokenBlocks; ++block) {
      mma_block(recalled, block, operand, load_b<kRowBytes>(stage.keys.keys, block, k));
      mma_block(output, block, operand, load_b<kRowBytes>(stage.keys.queries, block, k));
    }
  }
  scale_by_token(recalled, stage.mixing.decay_from_start);
  scale_by_token(output, stage.mixing.decay_from_start);

  ByToken corrected = {};
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
    const uint4 values =
        load_matrices_transposed(&stage.values[warp][16 * k + lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]);
    const auto less = [](uint32_t pair, const float* known) {
      return pack_bf16(unpack_bf16(pair).x - known[0], unpack_bf16(pair).y - known[1]);
    };
    const uint4 errors{less(values.x, recalled[2 * k]), less(values.y, recalled[2 * k] + 2),
                       less(values.z, recalled[2 * k + 1]), less(values.w, recalled[2 * k + 1] + 2)};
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
      mma_block(output, block, operand, stage.mixing.attention[ChunkMixing::block(block, k)][lane]);
    }
  }

  scale_by_token(corrected, stage.mixing.decay_to_end);
  const float decay = stage.mixing.decay_from_start[kChunkTokens - 1];
#pragma unroll
  for (auto& four : state) {
#pragma unroll
    for (float& value : four) value *= decay;
  }
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
    const uint4 operand = as_operand(corrected, k);
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      mma_block(state, block, operand, load_b_transposed<kRowBytes>(stage.keys.keys, k, block));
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
    scan_kernel(const __grid_constant__ DeltaRule rule, int first_long_sequence, ScanScratch scratch) {
  extern __shared__ __align__(128) char memory[];
  auto* stages = reinterpret_cast<Stage*>(memory);
  release_successor();
  const DeltaShape& shape = rule.shape;
  const int head = blockIdx.x / kBlocksAHead;
  const int key_head = shape.key_head_of(head);
  const int first_block = blockIdx.x % kBlocksAHead * kScanWarps;  // of 16 values
  const int first_chunk = rule.step.first_chunks[first_long_sequence + blockIdx.y];
  const ResolvedSequence sequence = rule.step.sequences[rule.step.chunks[first_chunk].sequence];
  const int num_chunks = rule.step.first_chunks[first_long_sequence + blockIdx.y + 1] - first_chunk;
  const int first_in_scratch = first_chunk - rule.step.first_chunks[first_long_sequence];
  const int warp = warp_index();
  const int lane = lane_index();
  const bool fetches = warp >= kScanWarps;
  const int first_value = 16 * (first_block + warp);
  wait_for_predecessor();

  const auto request = [&](int chunk) {
    Stage& stage = stages[chunk % 2];
    const int index = first_in_scratch + chunk;
    fetch<sizeof(ChunkKeys)>(&stage.keys, scratch.keys + index * shape.num_key_heads + key_head);
    fetch<sizeof(ChunkMixing)>(&stage.mixing, scratch.mixing + index * shape.num_value_heads + head);
    fetch<sizeof(stage.values)>(stage.values,
                                scratch.values[index * shape.num_value_heads + head].values[first_block]);
    commit_copies();
    if (constexpr int kAhead = 2; chunk + kAhead < num_chunks) {
      const int later_head = (index + kAhead) * shape.num_value_heads + head;
      const int part = blockIdx.x % kBlocksAHead;
      prefetch<sizeof(ChunkKeys)>(scratch.keys + (index + kAhead) * shape.num_key_heads + key_head, part,
                                  kBlocksAHead);
      prefetch<sizeof(ChunkMixing)>(scratch.mixing + later_head, part, kBlocksAHead);
      prefetch<sizeof(stage.values)>(scratch.values[later_head].values[first_block], 0, 1);
    }
    wait_for_copies<0>();
  };
  State state = {};
  const auto for_each_pair = [&](int slot, auto visit) {
    auto& cached = rule.head(slot, head).state;
#pragma unroll
    for (int i = 0; i < kDeltaHeadSize / 4; ++i) {
      visit(state[i / 2] + i % 2 * 2,
            &cached[first_value + lane / 4 + i % 2 * 8][i / 2 * 8 + 2 * (lane % 4)]);
    }
  };
  if (fetches) {
    request(0);
  } else if (sequence.position > 0) {
    for_each_pair(sequence.slot, [](float* own, const float* cached) {
      const float2 pair = load_as<float2>(cached);
      own[0] = pair.x;
      own[1] = pair.y;
    });
  }

  for (int chunk = 0; chunk < num_chunks; ++chunk) {
    __syncthreads();
    if (fetches) {
      if (chunk + 1 < num_chunks) request(chunk + 1);
      continue;
    }
    const ScanChunk planned = rule.step.chunks[first_chunk + chunk];
    ByToken output = {};
    scan_chunk(stages[chunk % 2], warp, state, output);

    Bf16* out = rule.out[sequence.first_row + planned.first_token + lane / 4] + head * kDeltaHeadSize +
                first_value + 2 * (lane % 4);
#pragma unroll
    for (int i = 0; i < kChunkTokens / 8; ++i, out += 8 * rule.out.stride) {
      const uint32_t low = transpose_matrix(pack_bf16(output[i][0], output[i][1]));
      const uint32_t high = transpose_matrix(pack_bf16(output[i][2], output[i][3]));
      store_if(lane / 4 + 8 * i < planned.num_tokens, out, low);
      store_if(lane / 4 + 8 * i < planned.num_tokens, out + 8, high);
    }
#pragma unroll 1
    for (const int slot : {planned.snapshot_slot, chunk + 1 == num_chunks ? sequence.slot : -1}) {
      if (slot >= 0)
        for_each_pair(slot, [](const float* own, float* cached) {
          store_as(cached, float2{own[0], own[1]});
        });
    }
  }
}

}  // namespace

void scan_chunks(const Gpu& gpu, const DeltaRule& rule, int first_long_sequence, int num_long_sequences,
                 const ScanScratch& scratch) {
  const dim3 grid(rule.shape.num_value_heads * kBlocksAHead, num_long_sequences);
  const int least_bytes =
      std::cmp_less_equal(grid.x * grid.y, gpu.num_sms) ? gpu.exclusive_shared_bytes() : 0;
  launch<scan_kernel>(gpu, {grid, kThreads, std::max<int>(2 * sizeof(Stage), least_bytes)}, rule,
                      first_long_sequence, scratch);
}

}  // namespace qwick::cuda
