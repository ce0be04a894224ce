#pragma once

#include <algorithm>
#include <array>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels/formats.h"
#include "base/error.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// As many rows as the registers can hold a panel's sums for.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kLineWords = kCacheLineBytes / sizeof(uint32_t);

// The forms in which a product's weights want their activations: a set of depths, 1 and 2 being its bits.
using Depths = int;

// A view of activations laid out for products, in each wanted form. Rows are grouped in tiles of kTileRows,
// the last of which may have fewer. A tile holds one cache line of each row, then the next line of each row.
class Operand {
 public:
  Operand(uint32_t* floats, uint32_t* pairs, int num_rows, int columns)
      : words_{floats, pairs}, num_rows_(num_rows), columns_(columns) {}

  // In the one form that BF16 weights want. `words` has room for num_rows * columns / Bf16Format::kDepth.
  static Operand for_bf16(uint32_t* words, int num_rows, int columns) {
    if (Bf16Format::kDepth == 2) return {nullptr, words, num_rows, columns};
    return {words, nullptr, num_rows, columns};
  }

  int num_rows() const { return num_rows_; }
  int columns() const { return columns_; }
  int tile_rows(int first_row) const { return std::min(num_rows_ - first_row, kTileRows); }

  // The memory of these rows, as an operand with tiles of its own.
  Operand part(int first_row, int num_rows) const {
    const size_t offset = static_cast<size_t>(first_row) * columns_;
    return {words_[0] != nullptr ? words_[0] + offset : nullptr,
            words_[1] != nullptr ? words_[1] + offset / 2 : nullptr, num_rows, columns_};
  }

  // `column` begins a line.
  template <int kDepth>
  uint32_t* line(int row, int column) const {
    const int first_row = row - row % kTileRows;
    return words_[kDepth - 1] + static_cast<size_t>(first_row) * (columns_ / kDepth) +
           column / kDepth * tile_rows(first_row) + (row - first_row) * kLineWords;
  }

  // `column` and `count` are multiples of kPanelWidth.
  HWY_INLINE void put(int row, int column, const float* values, int count) const {
    const int line_stride = tile_rows(row - row % kTileRows) * kLineWords;
    if (words_[0] != nullptr) {
      uint32_t* words = line<1>(row, column);
      for (int i = 0; i < count; i += kLineWords, words += line_stride) {
        for (int j = 0; j < kLineWords; j += kLanes)
          hn::StoreU(hn::BitCast(kWords, load(values + i + j)), kWords, words + j);
      }
    }
#if HWY_NATIVE_DOT_BF16
    if (words_[1] != nullptr) {
      const hn::ScalableTag<hwy::bfloat16_t> pairs;
      uint32_t* words = line<2>(row, column);
      for (int i = 0; i < count; i += 2 * kLineWords, words += line_stride) {
        const auto rounded = hn::OrderedDemote2To(pairs, load(values + i), load(values + i + kLanes));
        hn::StoreU(hn::BitCast(kWords, rounded), kWords, words);
      }
    }
#endif
  }

  // A whole row, after RMS norm.
  void put_normed(int row, const float* values, const float* gains, float epsilon) const {
    const float factor = inverse_rms(values, columns_, epsilon);
    HWY_ALIGN float normed[kColumnMultiple];
    for (int column = 0; column < columns_; column += kColumnMultiple) {
      scale(values + column, factor, gains + column, kColumnMultiple, normed);
      put(row, column, normed, kColumnMultiple);
    }
  }

 private:
  std::array<uint32_t*, 2> words_;  // by depth; null if that form is not wanted
  int num_rows_;
  int columns_;
};

// Room for one operand at a time. A form that is never used never becomes resident.
class OperandBuffer {
 public:
  OperandBuffer() = default;
  explicit OperandBuffer(size_t num_values) : floats_(num_values), pairs_(num_pairs(num_values)) {}
  static size_t bytes(size_t num_values) { return (num_values + num_pairs(num_values)) * sizeof(uint32_t); }

  Operand view(int num_rows, int columns, Depths depths) const {
    if (static_cast<size_t>(num_rows) * columns > floats_.span().size()) {
      throw Error("a product of {} rows and {} columns is larger than the back end was configured for",
                  num_rows, columns);
    }
    return {(depths & 1) != 0 ? floats_.data() : nullptr, (depths & 2) != 0 ? pairs_.data() : nullptr,
            num_rows, columns};
  }

 private:
  static size_t num_pairs(size_t num_values) { return Bf16Format::kDepth == 2 ? num_values / 2 : 0; }

  Buffer<uint32_t> floats_;
  Buffer<uint32_t> pairs_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
