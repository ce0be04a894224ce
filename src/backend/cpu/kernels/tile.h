#pragma once

// The innermost kernel of every product, attention's included: one tile of rows times one panel.

#include "backend/cpu/kernels/operand.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

struct Panel {
  WeightFormat format = WeightFormat::kBf16;
  const std::byte* values = nullptr;
  const float* scales = nullptr;  // one for each kFp8Block columns, if the format has them

  const std::byte* at(int column) const { return values + column * (kPanelWidth * value_bytes(format)); }
};

// Memory to fetch ahead of its use: `stride` bytes of it for each cache line of the panel that is read.
struct Lookahead {
  const std::byte* address = nullptr;
  int stride = kCacheLineBytes;
  const std::byte* end = nullptr;  // from here, fetching goes on at `resume`
  const std::byte* resume = nullptr;

  // For a panel that comes from memory as it is used, and the one that follows it.
  static Lookahead streaming(const std::byte* values, const std::byte* end, const std::byte* next) {
    constexpr ptrdiff_t kDistance = 8192;
    return {values + std::min(kDistance, end - values), kCacheLineBytes, end, next};
  }

  // For panels that are in the cache while the tiles of `num_rows` rows pass by. The tile at `first_row`
  // fetches a share of the `bytes` at `next` that matches its share of the work.
  static Lookahead shared(const std::byte* next, size_t bytes, int first_row, int num_rows) {
    return {next + bytes * first_row / num_rows,
            ceil_div(kCacheLineBytes * std::min(num_rows - first_row, kTileRows), num_rows)};
  }
};

struct TileProduct {
  int first_row = 0;  // of a tile
  int first_column = 0;
  int num_columns = 0;    // whole lines of the operand; whole blocks of scales, or part of one
  float* sums = nullptr;  // [tile's rows, kPanelWidth]
  int sums_stride = 0;
  bool adds = false;  // to what `sums` holds
  Lookahead lookahead;
};

void multiply_tile(const Operand& in, const Panel& panel, const TileProduct& product);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
