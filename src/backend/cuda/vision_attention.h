#pragma once

// The vision tower's attention: every patch sees all patches of its own picture or frame pair.

#include <type_traits>

#include "backend/cuda/gpu.h"
#include "base/numbers.h"

namespace qwick::cuda {

// Tensor cores read 8 rows by 8 columns at a time, as 128 neighbouring bytes.
constexpr int kCellSide = 8;
constexpr int kCellBytes = kCellSide * kCellSide * sizeof(Bf16);

// Tiles run this far past the last row of cells at most. What they find there must be finite.
constexpr int kMostTileQueries = 192;

// Queries, keys or values as [head, row / 8, cell, row % 8, 8]. That is how they lie in shared memory too, so
// a tile is one plain copy, and heads of 72 waste nothing.
struct PackedHeads {
  char* bytes = nullptr;
  int num_rows = 0;   // with the spare ones
  int num_cells = 0;  // across a head

  constexpr size_t bytes_of(size_t rows) const { return rows / kCellSide * num_cells * kCellBytes; }
  constexpr size_t head_bytes() const { return bytes_of(num_rows); }
  constexpr char* at(int head, int row, int cell = 0) const {
    return bytes + head * head_bytes() + (row / kCellSide * num_cells + cell) * kCellBytes +
           row % kCellSide * 16;
  }
};

// Products go 16 columns at a time, so queries of 72 end in a cell of zeros. It cancels whatever stands in
// for the keys' tenth cell.
constexpr int query_columns(int head_size) { return round_up(head_size, 16); }

struct PatchHeads {
  PackedHeads queries;  // scaled, so that a key's weight is 2^score
  PackedHeads keys;
  PackedHeads values;
  int count = 0;
};

// Over groups of equal size that follow one another.
struct VisionAttention {
  PatchHeads heads;
  int first_row = 0;  // of the first group
  int group_rows = 0;
  int num_groups = 0;
  int first_query = 0;  // within each group
  int num_queries = 0;
  Rows<Bf16> out;  // from the first query on

  // Tiles start on a cell's edge, which a group need not.
  constexpr int group_tiles(int tile_queries) const {
    const bool is_aligned = (first_row | first_query | (num_groups > 1 ? group_rows : 0)) % kCellSide == 0;
    return ceil_div(num_queries + (is_aligned ? 0 : kCellSide - 1), tile_queries);
  }
  constexpr int num_tiles(int tile_queries) const {
    return group_tiles(tile_queries) * heads.count * num_groups;
  }
};

void attend_patches_on_hopper(const Gpu& gpu, const VisionAttention& attention);
void attend_patches_on_any_card(const Gpu& gpu, const VisionAttention& attention);

// Calls `use` with the head size as a compile-time constant.
template <typename Use>
void with_head_size(const PatchHeads& heads, Use use) {
  heads.keys.num_cells* kCellSide == 64 ? use(std::integral_constant<int, 64>())
                                        : use(std::integral_constant<int, 72>());
}

}  // namespace qwick::cuda
