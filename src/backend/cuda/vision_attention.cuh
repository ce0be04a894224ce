#pragma once

// What the tower's attention kernels share.

#include "backend/cuda/running_softmax.cuh"
#include "backend/cuda/vision_attention.h"

namespace qwick::cuda {

template <int kHeadSize>
struct HeadLayout {
  static constexpr int kCells = kHeadSize / kCellSide;
  static constexpr int kQueryCells = query_columns(kHeadSize) / kCellSide;
  static constexpr int kRowBytes = kHeadSize * sizeof(Bf16);
  static constexpr int kQueryRowBytes = kQueryCells * 16;
};

// Some queries of one head, and the keys that they see. Neighbouring tiles have the same keys.
struct PatchTile {
  __device__ PatchTile(const VisionAttention& attention, int index, int tile_queries) {
    const int group_tiles = attention.group_tiles(tile_queries);
    head = index / group_tiles % attention.heads.count;
    first_key = attention.first_row + index / group_tiles / attention.heads.count * attention.group_rows;
    end_key = first_key + attention.group_rows;
    first_query = first_key + attention.first_query;
    end_query = first_query + attention.num_queries;
    first_query_row = (first_query & -kCellSide) + index % group_tiles * tile_queries;
  }

  __device__ int first_key_row() const { return first_key & -kCellSide; }

  // Hides the keys of other groups, among those from `key_row` on.
  template <int kFragments>
  __device__ void mask(float (&scores)[kFragments][4], int key_row) const {
    if (key_row >= first_key && key_row + 8 * kFragments <= end_key) return;
    const int own_key = key_row + 2 * (lane_index() % 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (own_key + i % 2 < first_key) scores[0][i] = -INFINITY;
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        if (8 * fragment + i % 2 >= end_key - own_key) scores[fragment][i] = -INFINITY;
      }
    }
  }

  // Writes a warp's 16 rows, which start at `first` within the tile.
  template <int kCells>
  __device__ void write(const float (&output)[kCells][4], const RunningSoftmax& softmax, int first,
                        const VisionAttention& attention) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float inverse = __fdividef(1, lane_sum<4>(softmax.sums[i]));
      const int row = first_query_row + first + lane_index() / 4 + 8 * i;
      if (row < first_query || row >= end_query) continue;
      Bf16* own = attention.out[row - attention.first_row - attention.first_query] +
                  head * kCells * kCellSide + 2 * (lane_index() % 4);
#pragma unroll
      for (int cell = 0; cell < kCells; ++cell) {
        store_as(own + kCellSide * cell,
                 pack_bf16(output[cell][2 * i] * inverse, output[cell][2 * i + 1] * inverse));
      }
    }
  }

  int head;
  int first_key;
  int end_key;
  int first_query;  // of those that are wanted, in all tiles of the group
  int end_query;
  int first_query_row;
};

}  // namespace qwick::cuda
