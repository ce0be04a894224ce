#pragma once

// Products for steps of many rows, dense or grouped by expert.

#include <span>

#include "backend/cuda/operand.h"

namespace qwick::cuda {

// Consecutive output rows that meet the same expert.
struct RowTile {
  int32_t expert = 0;
  int32_t first_row = 0;
  int32_t num_rows = 0;
};

// Output rows [0, num_dense_rows) meet the dense weights. The rows of `tiles` come after those, and meet
// their expert's part of the grouped weights. Their formats may differ only if they need decoding.
struct TiledProduct {
  Segment dense[2];  // the matrix; or for a gated product, the gate and the up projection
  Segment grouped[2];
  int width = 0;  // output columns
  int num_dense_rows = 0;
  const RowTile* tiles = nullptr;
  const int32_t* num_tiles = nullptr;
  int most_tiles = 0;
  int num_grouped_rows = 0;  // at most
  Operand in;
  const int32_t* sources =
      nullptr;  // if set, a grouped output row reads input row sources[row], else its own

  bool is_gated = false;
  Operand gated_out;  // SiLU(gate) . up, ready for the next product
  Destination out;    // for the others

  constexpr const Weights& any_weights() const { return (num_dense_rows > 0 ? dense : grouped)[0].weights; }
  constexpr bool needs_decoding(const Gpu& gpu) const {
    const Segment* some = num_dense_rows > 0 ? dense : grouped;
    const WeightFormat format = some[0].weights.format;
    return is_packed(format) || in.format != operand_format(gpu, format) ||
           (is_gated && some[1].weights.format != format);
  }
};

// The most rows that a RowTile may have.
constexpr int most_tile_rows(const Gpu& gpu) { return gpu.is_hopper ? 128 : 64; }

void multiply_on_hopper(const Gpu& gpu, const TiledProduct& product);
void multiply_on_any_card(const Gpu& gpu, const TiledProduct& product);
// Takes BF16 rows, and weights of any formats, which it decodes as it goes. A gated result is BF16 too.
void decode_and_multiply(const Gpu& gpu, const TiledProduct& product);

// Hopper has another kernel for dense products that are too small for the card. It takes one or two of the
// same rows at once, the one with the most weights last.
bool suits_split(const Gpu& gpu, const TiledProduct& product);
void multiply_split(const Gpu& gpu, std::span<const TiledProduct> products);

// The experts' gated product and the one that reads it, in one launch. `progress` holds zeros: one to count
// the tiles that are claimed, then one for each tile of rows.
constexpr bool can_multiply_both(const Gpu& gpu, const TiledProduct& first, const TiledProduct& second) {
  return gpu.is_hopper && !first.needs_decoding(gpu) && !second.needs_decoding(gpu) &&
         first.any_weights().format == second.any_weights().format;
}
void multiply_both(const Gpu& gpu, const TiledProduct& first, const TiledProduct& second, int32_t* progress);

inline void multiply(const Gpu& gpu, const TiledProduct& product) {
  if (product.needs_decoding(gpu)) return decode_and_multiply(gpu, product);
  gpu.is_hopper ? multiply_on_hopper(gpu, product) : multiply_on_any_card(gpu, product);
}

}  // namespace qwick::cuda
