#pragma once

// What both forms of the chunked scan share. Values do not mix, so a warp carries 16 of a head's values
// through the whole sequence. Everything is transposed, with values down the rows: each product's result is
// then the next one's operand, and never leaves the registers.

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda::scan {

constexpr int kTokenBlocks = kChunkTokens / 16;
constexpr int kKeyBlocks = kDeltaHeadSize / 16;

using State = float[kDeltaHeadSize / 8][4];  // [value, key]
using ByToken = float[kChunkTokens / 8][4];  // [value, token]
using WarpValues = Bf16[kChunkTokens][16];

// One head of the long sequence that blockIdx.y names, as far as the round has its chunks.
struct Track {
  __device__ Track(const DeltaRule& rule, const ScanRound& round, int head)
      : rule(rule), scratch(round.scratch), head(head) {
    const int32_t* own = rule.step.first_chunks + round.sequences.first + blockIdx.y;
    const int first = max(own[0], round.chunks.first);
    chunks = rule.step.chunks + first;
    sequence = rule.step.sequences[chunks->sequence];
    num_chunks = min(own[1], round.chunks.first + round.chunks.count) - first;
    first_in_scratch = first - round.chunks.first;
  }

  __device__ const ChunkKeys& keys(int chunk) const {
    return scratch.keys[(first_in_scratch + chunk) * rule.shape.num_key_heads + rule.shape.key_head_of(head)];
  }
  __device__ const ChunkMixing& mixing(int chunk) const {
    return scratch.mixing[(first_in_scratch + chunk) * rule.shape.num_value_heads + head];
  }
  __device__ const ChunkValues& values(int chunk) const {
    return scratch.values[(first_in_scratch + chunk) * rule.shape.num_value_heads + head];
  }

  __device__ void load_state(State& state, int first_value) const {
    if (sequence.position + chunks->first_token == 0) return;
    for_each_pair(state, sequence.slot, first_value, [](float* own, const float* cached) {
      const float2 pair = load_as<float2>(cached);
      own[0] = pair.x;
      own[1] = pair.y;
    });
  }

  // For a snapshot at the chunk's end, and after the last one.
  __device__ void keep_state(State& state, int first_value, int chunk, int snapshot_slot) const {
    if (snapshot_slot < 0 && chunk + 1 < num_chunks) return;
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const int slot = turn == 0 ? snapshot_slot : chunk + 1 == num_chunks ? sequence.slot : -1;
      if (slot < 0) continue;
      for_each_pair(state, slot, first_value, [](const float* own, float* cached) {
        store_as(cached, float2{own[0], own[1]});
      });
    }
  }

  template <typename Visit>
  __device__ void for_each_pair(State& state, int slot, int first_value, Visit visit) const {
    float* cached = &rule.head(slot, head).state[first_value + lane_index() / 4][2 * (lane_index() % 4)];
#pragma unroll
    for (int i = 0; i < kDeltaHeadSize / 4; ++i)
      visit(state[i / 2] + i % 2 * 2, cached + i % 2 * 8 * kDeltaHeadSize + i / 2 * 8);
  }

  const DeltaRule& rule;
  const ScanScratch& scratch;
  int head;
  const ScanChunk* chunks;
  ResolvedSequence sequence;
  int num_chunks;
  int first_in_scratch;
};

// A lane's share of one factor for each token.
struct TokenFactors {
  __device__ explicit TokenFactors(const float* factors) {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 8; ++i)
      pairs[i] = load_as<float2>(factors + 8 * i + 2 * (lane_index() % 4));
  }

  // Tokens [16 block, 16 block + 16) of `sums`, scaled, as a BF16 operand.
  __device__ uint4 operand(const ByToken& sums, int block) const {
    const auto pack = [&](int i) {
      const float* pair = sums[2 * block + i / 2] + i % 2 * 2;
      return pack_bf16(pair[0] * pairs[2 * block + i / 2].x, pair[1] * pairs[2 * block + i / 2].y);
    };
    return {pack(0), pack(1), pack(2), pack(3)};
  }

  // The same of `values` less the scaled sums.
  __device__ uint4 errors(uint4 values, const ByToken& sums, int block) const {
    const auto less = [&](uint32_t wanted, int i) {
      const float* known = sums[2 * block + i / 2] + i % 2 * 2;
      const float2 factors = pairs[2 * block + i / 2];
      return pack_bf16(unpack_bf16(wanted).x - known[0] * factors.x,
                       unpack_bf16(wanted).y - known[1] * factors.y);
    };
    return {less(values.x, 0), less(values.y, 1), less(values.z, 2), less(values.w, 3)};
  }

  __device__ void scale(ByToken& sums) const {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i)
      sums[i / 4][i % 4] *= i % 2 == 0 ? pairs[i / 4].x : pairs[i / 4].y;
  }

  float2 pairs[kChunkTokens / 8];
};

__device__ inline uint4 load_values(const WarpValues& values, int block) {
  const int lane = lane_index();
  return load_matrices_transposed(&values[16 * block + lane % 8 + lane / 16 * 8][lane / 8 % 2 * 8]);
}

__device__ inline void scale(State& state, float decay) {
#pragma unroll
  for (int i = 0; i < kDeltaHeadSize / 2; ++i) state[i / 4][i % 4] *= decay;
}

}  // namespace qwick::cuda::scan
