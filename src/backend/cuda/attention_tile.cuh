#pragma once

// What the attention kernels share: a tile's queries, the running softmax, and writing the result.

#include "backend/cuda/attention.h"
#include "backend/cuda/running_softmax.cuh"

namespace qwick::cuda {

// A block's tile. Blocks go by tile, then by KV head.
struct QueryTile {
  __device__ QueryTile(const Attention& attention, const AttentionTile* tiles, int num_queries)
      : attention(attention),
        kv_head(blockIdx.x % attention.shape.num_kv_heads),
        tile(tiles[blockIdx.x / attention.shape.num_kv_heads]),
        sequence(attention.step.sequences[tile.sequence]),
        end_key(min(tile.end_key, position(num_queries - 1) + 1)) {}

  // `query` counts from the tile's first. Those past the sequence's end stand in for its last.
  __device__ int last_query() const {
    return sequence.num_rows * attention.group.divisor() - 1 - tile.first_query;
  }
  __device__ int token(int query) const {
    return attention.group.quotient(tile.first_query + min(query, last_query()));
  }
  __device__ int head(int query) const {
    return kv_head * attention.group.divisor() + attention.group.remainder(tile.first_query + query);
  }
  __device__ int position(int query) const { return sequence.position + token(query); }
  __device__ const Bf16* query_values(int query) const {
    return attention.projected[sequence.first_row + token(query)] +
           head(query) * attention.shape.query_stride();
  }
  __device__ int page_row(int key) const {
    return attention.page_row(attention.step.page_table[sequence.slot][key / kPageTokens], kv_head);
  }

  const Attention& attention;
  int kv_head;
  AttentionTile tile;
  ResolvedSequence sequence;
  int end_key;
};

// Sixteen FP8 values of the cache become two neighbouring pieces of a swizzled BF16 tile.
template <int kRowBytes>
__device__ void store_widened(char* tile, int row, int first_piece, uint4 sixteen) {
  const auto exact = [](uint32_t pair) {
    constexpr uint32_t kRebias = float_to_bf16(kFp8Rebias) * 0x10001U;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(kRebias), "r"(0));
    return pair;
  };
  const auto store = [&](int piece, uint2 low, uint2 high) {
    store_as(tile + swizzled<kRowBytes>(row, piece),
             uint4{exact(low.x), exact(low.y), exact(high.x), exact(high.y)});
  };
  store(first_piece, widen_fp8(sixteen.x), widen_fp8(sixteen.y));
  store(first_piece + 1, widen_fp8(sixteen.z), widen_fp8(sixteen.w));
}

// Attention of one warp's 16 queries, over kColumns of the values' columns.
template <int kHeadSize, int kColumns>
class RunningAttention {
 public:
  float output[kColumns / 8][4] = {};

  __device__ RunningAttention(const QueryTile& tile, int first_query)
      : first_query_(first_query),
        first_key_(tile.attention.first_key),
        scale_(kScale * tile.attention.key_scale) {
#pragma unroll
    for (int i = 0; i < 2; ++i) last_keys_[i] = min(tile.position(own_query(i)), tile.end_key - 1);
  }

  // Turns the scores of the keys from `first_key` on into weights, and rescales the output to match.
  template <int kFragments>
  __device__ void weigh(float (&scores)[kFragments][4], int first_key) {
    if (first_key + 8 * kFragments - 1 > last_keys_[0] || first_key < first_key_) {
      const int own_key = first_key + 2 * (lane_index() % 4);
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int key = own_key + 8 * fragment + i % 2;
          if (key > last_keys_[i / 2] || key < first_key_) scores[fragment][i] = -INFINITY;
        }
      }
    }
    softmax_.weigh(scores, scale_, output);
  }

  __device__ void write(const QueryTile& tile, int first_column) const {
    const Attention& attention = tile.attention;
    const int column = first_column + 2 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float sum = lane_sum<4>(softmax_.sums[i]);
      const float inverse = sum == 0 ? 0 : attention.value_scale / sum;
      const int query = own_query(i);
      if (query > tile.last_query()) continue;
      if (tile.tile.first_partial >= 0) {
        const int at =
            (tile.tile.first_partial + tile.token(query)) * attention.shape.num_heads + tile.head(query);
        if (column == 0) attention.partials.log_sums[at] = softmax_.largest[i] + __log2f(sum);
#pragma unroll
        for (int fragment = 0; fragment < kColumns / 8; ++fragment) {
          store_as(attention.partials.outputs + at * kHeadSize + column + 8 * fragment,
                   float2{output[fragment][2 * i] * inverse, output[fragment][2 * i + 1] * inverse});
        }
        continue;
      }
      Bf16* out =
          attention.out[tile.sequence.first_row + tile.token(query)] + tile.head(query) * kHeadSize + column;
      const auto store = [&](int fragment, float2 opening) {
        store_as(out + 8 * fragment, pack_bf16(output[fragment][2 * i] * inverse * opening.x,
                                               output[fragment][2 * i + 1] * inverse * opening.y));
      };
      if (!attention.shape.has_gate) {
#pragma unroll
        for (int fragment = 0; fragment < kColumns / 8; ++fragment) store(fragment, {1, 1});
        continue;
      }
      uint32_t gates[kColumns / 8];
      const Bf16* gate = tile.query_values(query) + kHeadSize + column;
#pragma unroll
      for (int fragment = 0; fragment < kColumns / 8; ++fragment)
        gates[fragment] = load_as<uint32_t>(gate + 8 * fragment);
#pragma unroll
      for (int fragment = 0; fragment < kColumns / 8; ++fragment)
        store(fragment, {sigmoid(unpack_bf16(gates[fragment]).x), sigmoid(unpack_bf16(gates[fragment]).y)});
    }
  }

 private:
  static constexpr float kScale = kLog2E * (kHeadSize == 64    ? 0.125F
                                            : kHeadSize == 128 ? 0.088388348F
                                                               : 0.0625F);

  __device__ int own_query(int i) const { return first_query_ + lane_index() / 4 + 8 * i; }

  int first_query_;
  int first_key_;
  float scale_;
  int last_keys_[2];
  RunningSoftmax softmax_;
};

}  // namespace qwick::cuda
