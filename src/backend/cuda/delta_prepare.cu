// Everything in the chunked delta rule that does not depend on the state, for all chunks at once. A block
// takes one chunk of one key head, with its value heads. D[i, j] is the decay from token j to token i.

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kWarpTokens = kChunkTokens / kWarps;
constexpr int kRowBytes = kDeltaHeadSize * sizeof(Bf16);
constexpr int kHeadsAPass = 2;

struct Shared {
  union {
    ChunkKeys keys;
    float lower[kHeadsAPass][kChunkTokens][kChunkTokens + 4];  // beta K K^T . D
  };
  float log_decay[kHeadsAPass][kChunkTokens];  // base 2, summed from the chunk's start
  float beta[kHeadsAPass][kChunkTokens];
};

struct Chunk {
  const DeltaRule& rule;
  ResolvedSequence sequence;
  int first_token;

  __device__ bool has(int token) const { return first_token + token < sequence.num_rows; }

  // Calls use(token, values) for each of the warp's tokens of one head. Those past the end are zero.
  template <typename Use>
  __device__ void convolve(int first_channel, Use use) const {
    const int channel = first_channel + 4 * lane_index();
    const int first = threadIdx.x / kWarpSize * kWarpTokens;
    uint2 bits[kConvTaps - 1 + kWarpTokens];
#pragma unroll
    for (int i = 0; i < kConvTaps - 1 + kWarpTokens; ++i) {
      bits[i] = conv_input(rule, sequence, first_token + first + i - (kConvTaps - 1), channel);
    }
    Convolution convolution(rule, channel);
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i) convolution.remember(bits[i]);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const float4 values = convolution.apply(bits[kConvTaps - 1 + i]);
      use(first + i, has(first + i) ? values : float4{});
    }
  }

  // One warp, two tokens a lane.
  __device__ void make_gates(int head, float* log_decay, float* beta, ChunkMixing& out) const {
    const GateWeights weights(rule, head);
    const int token = 2 * lane_index();
    Gates gates[2];
    for (int i = 0; i < 2; ++i) {
      if (has(token + i)) gates[i] = weights.apply(rule, sequence.first_row + first_token + token + i);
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
    store_as(out.decay_from_start + token, float2{fast_exp2(sums.x), fast_exp2(sums.y)});
    store_as(out.decay_to_end + token, float2{fast_exp2(total - sums.x), fast_exp2(total - sums.y)});
  }
};

// Forward substitution, in FP32: a thread works out one column of the solver.
__device__ void solve_column(const float (&lower)[kChunkTokens][kChunkTokens + 4], int column, float beta,
                             ChunkMixing& out) {
  float solved[kChunkTokens];
#pragma unroll
  for (int row = 0; row < kChunkTokens; ++row) {
    float sums[2] = {row == column ? beta : 0, 0};
#pragma unroll
    for (int first = 0; first < row; first += 4) {
      const float4 four = load_as<float4>(&lower[row][first]);
      const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i < row) sums[i % 2] -= weights[i] * solved[first + i];
      }
    }
    solved[row] = sums[0] + sums[1];
    if (row % 8 == 7 && row / 16 >= column / 16) {
      const float* eight = solved + row - 7;
      out.solver[ChunkMixing::block(row / 16, column / 16)][row / 8 % 2 * 16 + column % 16] = {
          pack_bf16(eight[0], eight[1]), pack_bf16(eight[2], eight[3]), pack_bf16(eight[4], eight[5]),
          pack_bf16(eight[6], eight[7])};
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    prepare_kernel(const __grid_constant__ DeltaRule rule, int first_chunk, ScanScratch scratch) {
  __shared__ __align__(128) Shared shared;
  release_successor();
  const DeltaShape& shape = rule.shape;
  const int key_head = blockIdx.x % shape.num_key_heads;
  const int index = blockIdx.x / shape.num_key_heads;
  const ScanChunk planned = rule.step.chunks[first_chunk + index];
  const Chunk chunk{rule, rule.step.sequences[planned.sequence], planned.first_token};
  const int warp = warp_index();
  const int lane = lane_index();
  const int ratio = shape.num_value_heads / shape.num_key_heads;
  const int first_head = key_head * ratio;
  ChunkMixing* mixing = scratch.mixing + index * shape.num_value_heads + first_head;
  wait_for_predecessor();

#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    char* tile = side == 0 ? shared.keys.queries : shared.keys.keys;
    char* copy = side == 0 ? scratch.keys[blockIdx.x].queries : scratch.keys[blockIdx.x].keys;
    chunk.convolve(side * shape.key_offset() + key_head * kDeltaHeadSize, [&](int token, float4 values) {
      const uint2 bits = pack_bf16(to_length(values, side == 0 ? kQueryScale : 1));
      const int at = swizzled<kRowBytes>(token, lane / 2) + lane % 2 * 8;
      store_as(tile + at, bits);
      store_as(copy + at, bits);
    });
  }
#pragma unroll 1
  for (int head = first_head; head < first_head + ratio; ++head) {
    ChunkValues& out = scratch.values[index * shape.num_value_heads + head];
    chunk.convolve(shape.value_offset() + head * kDeltaHeadSize, [&](int token, float4 values) {
      store_as(&out.values[lane / 4][token][lane % 4 * 4], pack_bf16(values));
    });
  }
  __syncthreads();

  // Warps 0 to 3 hold 16 rows each of K K^T, and warps 4 to 7 of Q K^T.
  const int row_block = warp % 4;
  float products[kChunkTokens / 8][4] = {};
#pragma unroll
  for (int k = 0; k < kDeltaHeadSize / 16; ++k) {
    const uint4 rows = load_a<kRowBytes>(warp < 4 ? shared.keys.keys : shared.keys.queries, row_block, k);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (block <= row_block) mma_block(products, block, rows, load_b<kRowBytes>(shared.keys.keys, block, k));
    }
  }

#pragma unroll 1
  for (int first = 0; first < ratio; first += kHeadsAPass) {
    const int num_heads = min(kHeadsAPass, ratio - first);
    if (first > 0) __syncthreads();
    if (warp < num_heads) {
      chunk.make_gates(first_head + first + warp, shared.log_decay[warp], shared.beta[warp],
                       mixing[first + warp]);
    }
    __syncthreads();
#pragma unroll 1
    for (int head = 0; head < num_heads; ++head) {
#pragma unroll
      for (int block = 0; block < 4; ++block) {
        if (block > row_block) continue;
        uint32_t operand[4];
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
          if (warp < 4)
            store_as(&shared.lower[head][row][column], float2{decayed.x * beta, decayed.y * beta});
          operand[i] = pack_bf16(decayed.x, decayed.y);
        }
        if (warp >= 4) {
          mixing[first + head].attention[ChunkMixing::block(row_block, block)][lane] = {
              operand[0], operand[1], operand[2], operand[3]};
        }
      }
    }
    __syncthreads();
    if (const int head = threadIdx.x / kChunkTokens; head < num_heads) {
      const int column = threadIdx.x % kChunkTokens;
      solve_column(shared.lower[head], column, shared.beta[head][column], mixing[first + head]);
    }
  }
}

}  // namespace

void prepare_chunks(const Gpu& gpu, const DeltaRule& rule, int first_chunk, int num_chunks,
                    const ScanScratch& scratch) {
  launch<prepare_kernel>(gpu, {dim3(num_chunks * rule.shape.num_key_heads), kThreads}, rule, first_chunk,
                         scratch);
}

}  // namespace qwick::cuda
