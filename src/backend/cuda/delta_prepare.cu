// Everything in the chunked delta rule that does not depend on the state, for all chunks at once. A block
// takes one chunk of one key head, with its value heads. D[i, j] is the decay from token j to token i.

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpTokens = kChunkTokens / kWarps;
constexpr int kHeadsAPass = 2;

using HeadTaps = float[kDeltaHeadSize][kConvTaps];
using Lower = float[kChunkTokens][kChunkTokens + 8];

struct Shared {
  union {
    ChunkKeys keys;
    Lower lower[kHeadsAPass];  // beta K K^T . D
  };
  float log_decay[kHeadsAPass][kChunkTokens];  // base 2, summed from the chunk's start
  float beta[kHeadsAPass][kChunkTokens];
};

struct Chunk {
  const DeltaRule& rule;
  ResolvedSequence sequence;
  int first_token;
  int num_tokens;
  int snapshot_slot;

  // A snapshot at the chunk's end needs the convolution's last inputs. One warp copies each.
  __device__ void keep_inputs(int channel) const {
    const int token = first_token + num_tokens - 1 - threadIdx.x / kWarpSize;
    if (threadIdx.x / kWarpSize >= kConvTaps - 1 || sequence.position + token < 0) return;
    store_as(rule.conv_input(snapshot_slot, sequence.position + token) + channel,
             conv_input(rule, sequence, token, channel));
  }

  // The convolution's inputs for the warp's tokens of one head. Those past the end are never used.
  __device__ void load(int channel, uint2 (&bits)[kConvTaps - 1 + kWarpTokens]) const {
    const int first = first_token + threadIdx.x / kWarpSize * kWarpTokens - (kConvTaps - 1);
    const Bf16* own = rule.projected[sequence.first_row] + channel;
#pragma unroll
    for (int i = 0; i < kConvTaps - 1 + kWarpTokens; ++i) {
      bits[i] = load_as<uint2>(own + max(min(first + i, sequence.num_rows - 1), 0) * rule.projected.stride);
    }
    if (first >= 0) return;
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i) bits[i] = conv_input(rule, sequence, first + i, channel);
  }

  // The first channel of the queries, the keys, and then each value head.
  __device__ int first_channel(int key_head, int part) const {
    const DeltaShape& shape = rule.shape;
    return kDeltaHeadSize * (part < 2 ? part * shape.num_key_heads + key_head
                                      : 2 * shape.num_key_heads + shape.value_head_of(key_head, part - 2));
  }

  __device__ void request_taps(int key_head, HeadTaps* taps) const {
    for (int part = 0; part < 2 + rule.shape.heads_per_key(); ++part)
      copy_async(taps[part], rule.conv + first_channel(key_head, part) * kConvTaps, sizeof(HeadTaps),
                 threadIdx.x, kThreads);
    commit_copies();
  }

  // Makes all those parts. `values` are the whole chunk's.
  __device__ void convolve(int key_head, const HeadTaps* taps, ChunkKeys& shared_keys, ChunkKeys& keys,
                           ChunkValues* values) const {
    const DeltaShape& shape = rule.shape;
    const int ratio = shape.heads_per_key();
    const int lane = lane_index();
    const int first = threadIdx.x / kWarpSize * kWarpTokens;
    const auto channel_of = [&](int part) { return first_channel(key_head, part) + 4 * lane; };
    uint2 next[kConvTaps - 1 + kWarpTokens];
    load(channel_of(0), next);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int part = 0; part < 2 + ratio; ++part) {
      if (snapshot_slot >= 0) keep_inputs(channel_of(part));
      Convolution convolution(taps[part][4 * lane]);
      float4 results[kWarpTokens];
      uint2 bits[kConvTaps - 1 + kWarpTokens];
      memcpy(bits, next, sizeof(bits));
      if (part + 1 < 2 + ratio) load(channel_of(part + 1), next);
#pragma unroll
      for (int i = 0; i < kConvTaps - 1; ++i) convolution.remember(bits[i]);
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i) results[i] = convolution.apply(bits[kConvTaps - 1 + i]);
      if (part >= 2) {
        ChunkValues& own = values[shape.value_head_of(key_head, part - 2)];
#pragma unroll
        for (int i = 0; i < kWarpTokens; ++i) {
          store_as(&own.values[lane / 4][first + i][lane % 4 * 4], pack_bf16(results[i]));
        }
        continue;
      }
      const int panel = (2 * part + lane / 16) * sizeof(ChunkPanel);
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i) {
        const uint2 unit = pack_bf16(to_length(results[i], part == 0 ? kQueryScale : 1));
        const int at = panel + first * kStripBytes + swizzled<kStripBytes>(i, lane % 16 / 2) + lane % 2 * 8;
        store_as(reinterpret_cast<char*>(&shared_keys) + at, unit);
        store_as(reinterpret_cast<char*>(&keys) + at, unit);
      }
    }
  }

  // One warp, two tokens a lane. Tokens past the end get gates that leave the state alone.
  __device__ void make_gates(int head, float* log_decay, float* beta, ChunkMixing& out) const {
    const GateWeights weights(rule, head);
    const int token = 2 * lane_index();
    Gates gates[2];
    for (int i = 0; i < 2; ++i) {
      if (token + i < num_tokens)
        gates[i] = weights.apply(rule, sequence.first_row + first_token + token + i);
    }
    float through = (gates[0].log_decay + gates[1].log_decay) * kLog2E;
#pragma unroll
    for (int step = 1; step < kWarpSize; step *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, through, step);
      if (lane_index() >= step) through += earlier;
    }
    const float total = __shfl_sync(kAllLanes, through, kWarpSize - 1);
    const float2 sums{through - gates[1].log_decay * kLog2E, through};
    store_as(log_decay + token, sums);
    store_as(beta + token, float2{gates[0].beta, gates[1].beta});
    store_as(out.decays.from_start + token, float2{fast_exp2(sums.x), fast_exp2(sums.y)});
    store_as(out.decays.to_end + token, float2{fast_exp2(total - sums.x), fast_exp2(total - sums.y)});
  }
};

// Replaces diagonal block `block` of L by that of the inverse of I + L: forward substitution, a column a
// lane.
__device__ void invert_diagonal_block(Lower& lower, int block) {
  const int column = lane_index() % 16;
  float solved[16];
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    solved[row] = row == column ? 1 : 0;
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const float4 four = load_as<float4>(&lower[16 * block + row][16 * block + first]);
      const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) solved[row] -= weights[i] * solved[first + i];
      }
    }
  }
  __syncwarp();
#pragma unroll
  for (int row = 0; row < 16; ++row) {
    if (lane_index() < 16) lower[16 * block + row][16 * block + column] = solved[row];
  }
}

using Block = float[2][4];  // 16 x 16, as fragments

// sums += left * (block (row, column) of `lower`)^T, in TF32, whose error is an eighth of the solver's own
// BF16.
__device__ void add_block_product(Block& sums, const Block& left, const Lower& lower, int row, int column) {
  const auto round = [](float value) { return __float_as_uint(value) + 0x1000; };
#pragma unroll
  for (int k = 0; k < 2; ++k) {
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const float2 b = load_as<float2>(
          &lower[16 * row + 8 * n + lane_index() / 4][16 * column + 8 * k + lane_index() % 4 * 2]);
      asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%0, %1, %2, %3};"
          : "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
          : "r"(round(left[k][0])), "r"(round(left[k][2])), "r"(round(left[k][1])), "r"(round(left[k][3])),
            "r"(round(b.x)), "r"(round(b.y)));
    }
  }
}

// One warp works down a column of the solver's blocks, holding each transposed. The diagonal ones are
// inverted.
__device__ void solve_block_column(const Lower& lower, int column, const float* beta, ChunkMixing& out) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  Block solved[4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int own_column = 16 * column + g + i / 2 % 2 * 8;
    solved[0][i / 4][i % 4] = lower[16 * column + i / 4 * 8 + 2 * t + i % 2][own_column] * beta[own_column];
  }
#pragma unroll
  for (int below = 0; below < 4; ++below) {
    const int row = column + below;
    if (row >= 4) break;
    if (below > 0) {
      Block known = {};
#pragma unroll
      for (int i = 0; i < below; ++i) add_block_product(known, solved[i], lower, row, column + i);
#pragma unroll
      for (int i = 0; i < 8; ++i) known[i / 4][i % 4] = -known[i / 4][i % 4];
      add_block_product(solved[below], known, lower, row, row);
    }
    auto* words = reinterpret_cast<uint32_t*>(out.solver[ChunkMixing::block(row, column)]);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = solved[below][i / 2] + i % 2 * 2;
      words[i * kWarpSize + lane_index()] = pack_bf16(pair[0], pair[1]);
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ DeltaRule rule, const __grid_constant__ ScanRound round) {
  __shared__ __align__(128) Shared shared;
  extern __shared__ __align__(16) HeadTaps taps[];
  release_successor();
  const DeltaShape& shape = rule.shape;
  const ScanScratch& scratch = round.scratch;
  const int key_head = blockIdx.x % shape.num_key_heads;
  const int index = blockIdx.x / shape.num_key_heads;
  const ScanChunk planned = rule.step.chunks[round.chunks.first + index];
  const Chunk chunk{rule, rule.step.sequences[planned.sequence], planned.first_token, planned.num_tokens,
                    planned.snapshot_slot};
  const int warp = warp_index();
  const int lane = lane_index();
  const int ratio = shape.heads_per_key();
  const auto mixing = [&](int head) -> ChunkMixing& {
    return scratch.mixing[index * shape.num_value_heads + shape.value_head_of(key_head, head)];
  };
  const auto make_gates = [&](int first) {
    const int head = kWarps - 1 - warp;
    if (head >= min(kHeadsAPass, ratio - first)) return;
    chunk.make_gates(shape.value_head_of(key_head, first + head), shared.log_decay[head], shared.beta[head],
                     mixing(first + head));
  };
  chunk.request_taps(key_head, taps);
  if (!round.follows_scan) wait_for_predecessor();
  make_gates(0);
  chunk.convolve(key_head, taps, shared.keys, scratch.keys[blockIdx.x],
                 scratch.values + index * shape.num_value_heads);
  __syncthreads();

  // Warps 0 to 3 hold 16 rows each of K K^T, and warps 4 to 7 of Q K^T.
  const int row_block = warp % 4;
  float products[kChunkTokens / 8][4] = {};
#pragma unroll
  for (int k = 0; k < kDeltaHeadSize / 16; ++k) {
    const char* keys = shared.keys.keys[k / 4];
    const uint4 rows = load_a<kStripBytes>(warp < 4 ? keys : shared.keys.queries[k / 4], row_block, k % 4);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block <= row_block) mma_block(products, block, rows, load_b<kStripBytes>(keys, block, k % 4));
    }
  }

#pragma unroll 1
  for (int first = 0; first < ratio; first += kHeadsAPass) {
    const int num_heads = min(kHeadsAPass, ratio - first);
    if (first > 0) {
      __syncthreads();
      make_gates(first);
    }
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < num_heads; ++head) {
      ChunkMixing& out = mixing(first + head);
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        if (block > row_block) continue;
        auto* words = reinterpret_cast<uint32_t*>(out.attention[ChunkMixing::block(row_block, block)]);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = 16 * row_block + lane / 4 + 8 * (i / 2);
          const int column = 16 * block + 8 * (i % 2) + 2 * (lane % 4);
          const float* log_decay = shared.log_decay[head];
          const float* pair = products[2 * block + i % 2] + i / 2 * 2;
          // Only differences with row >= column are used; the others would overflow.
          const float2 decayed{
              row >= column ? pair[0] * fast_exp2(log_decay[row] - log_decay[column]) : 0,
              row > column ? pair[1] * fast_exp2(log_decay[row] - log_decay[column + 1]) : 0};
          const float beta = shared.beta[head][row];
          if (warp < 4) {
            store_as(&shared.lower[head][row][column], float2{decayed.x * beta, decayed.y * beta});
          } else {
            words[(i % 2 * 2 + i / 2) * kWarpSize + lane] = pack_bf16(decayed.x, decayed.y);
          }
        }
      }
    }
    __syncthreads();
    const int head = warp / 4;
    if (head < num_heads) invert_diagonal_block(shared.lower[head], row_block);
    __syncthreads();
    if (head < num_heads)
      solve_block_column(shared.lower[head], row_block, shared.beta[head], mixing(first + head));
  }
  if (blockIdx.x == gridDim.x - 1) wait_for_predecessor();
}

}  // namespace

void prepare_chunks(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round) {
  const int taps_bytes = (2 + rule.shape.heads_per_key()) * sizeof(HeadTaps);
  launch<prepare_kernel>(gpu, {dim3(round.chunks.count * rule.shape.num_key_heads), kThreads, taps_bytes},
                         rule, round);
}

}  // namespace qwick::cuda
