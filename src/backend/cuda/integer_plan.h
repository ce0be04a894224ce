#pragma once

// How decode_and_multiply cuts a product up. The weights are the tensor cores' first operand, which each warp
// decodes in its registers, and the step's rows are the second. Each of a block's kMultipliers warps takes
// two panels at a time. Where that gives too few tiles, the 16 panels are fewer ones, split along their
// columns.

#include "backend/cuda/tiled_product.h"

namespace qwick::cuda::packed {

constexpr int kMultipliers = 8;
constexpr int kPanels = 2 * kMultipliers;
constexpr int kMostInputRows = 128;  // of a stage
constexpr int kNarrowTileRows = 32;
constexpr int kMostStages = 8;

struct ProductPlan {
  Weights weights[2][2];  // dense and grouped; for a warp's first panel and for its second
  Points points;
  Rows<uint8_t> in;
  const int32_t* sources = nullptr;
  const RowTile* tiles = nullptr;
  const int32_t* num_tiles = nullptr;
  Destination out;
  int width = 0;
  int num_dense_rows = 0;
  bool is_gated = false;        // by weights of one format
  bool out_holds_gate = false;  // for the up projection of a network whose gate has another

  int tile_rows = 0;  // a power of two
  int splits = 1;     // 1, 2, or, if not gated, 4
  int num_steps = 0;  // of each split
  int panel_bytes = 0;
  int num_stages = 0;
  int num_blocks = 0;
  int shared_bytes = 0;

  constexpr int tile_columns() const { return (is_gated ? kMultipliers : kPanels) * kRows / splits; }
  constexpr int column_tiles() const { return ceil_div(width, tile_columns()); }
  constexpr int dense_tiles() const { return ceil_div(num_dense_rows, tile_rows); }

  // Which of a tile's columns a warp's panel starts at, and which split it takes.
  constexpr int panel_column(int warp, int panel) const {
    const int place = splits == 1 ? warp : warp % 4;
    return (is_gated || splits == 4 ? place : 2 * place + panel) * kRows;
  }
  constexpr int split_of(int warp, int panel) const {
    return splits == 1 ? 0 : splits == 2 ? warp / 4 : warp / 4 * 2 + panel;
  }

  // A stage is a step of each split's input rows, and then of each panel.
  constexpr int input_bytes() const { return splits * tile_rows * kStripBytes; }
  constexpr int stage_bytes() const { return input_bytes() + kPanels * panel_bytes; }
};

// `other_bytes` is the shared memory that a block needs beside its stages and the codebooks.
ProductPlan plan_product(const Gpu& gpu, const TiledProduct& product, int other_bytes);

}  // namespace qwick::cuda::packed
