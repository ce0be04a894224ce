#pragma once

#include <algorithm>
#include <array>

#include "backend/cpu/buffer.h"
#include "backend/cpu/kernels/byte_line.h"
#include "backend/cpu/kernels/formats.h"
#include "base/error.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// As many rows as the registers can hold a panel's sums for.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int kLineWords = kCacheLineBytes / sizeof(uint32_t);

// Integer kernels and AMX take rows in bands, which are whole tiles of either.
constexpr int kBandRows = 96;
// With fewer rows, AMX does not repay the expanding of weights.
constexpr int kFewestAmxRows = 24;

// The forms in which a product's weights want their activations: a set of depths, 1, 2 and 4 being its bits.
using Depths = int;
// With this bit too, and enough rows, AMX takes over from the kernels of depths 2 and 4.
constexpr Depths kAmxAllowed = 8;
constexpr Depths kPowerSteps = 16;  // see wants_power_steps

// A view of activations laid out for products, in each wanted form. Rows are grouped in tiles of kTileRows,
// the last of which may have fewer. A tile holds one cache line of each row, then the next line of each row.
// ByteLines lie likewise, in bands.
class Operand {
 public:
  Operand(uint32_t* floats, uint32_t* pairs, ByteLine* lines, int num_rows, int columns, Depths depths)
      : words_{floats, pairs}, lines_(lines), num_rows_(num_rows), columns_(columns), depths_(depths) {}

  // In the one form that BF16 weights want. `words` has room for num_rows * columns / Bf16Format::kDepth.
  static Operand for_bf16(uint32_t* words, int num_rows, int columns) {
    return {words, words, nullptr, num_rows, columns, Bf16Format::kDepth};
  }

  int num_rows() const { return num_rows_; }
  int columns() const { return columns_; }
  int tile_rows(int first_row) const { return std::min(num_rows_ - first_row, kTileRows); }
  int band_rows(int first_row) const { return std::min(num_rows_ - first_row, kBandRows); }
  bool uses_amx() const { return (depths_ & kAmxAllowed) != 0 && num_rows_ >= kFewestAmxRows; }
  bool has_bytes() const { return (depths_ & 4) != 0; }

  // The memory of these rows, as an operand with tiles of its own.
  Operand part(int first_row, int num_rows) const {
    const size_t offset = static_cast<size_t>(first_row) * columns_;
    return {words_[0] + offset,
            words_[1] + (Bf16Format::kDepth == 2 ? offset / 2 : 0),
            lines_ + offset / kRunValues,
            num_rows,
            columns_,
            depths_};
  }

  // `column` begins a line.
  template <int kDepth>
  uint32_t* line(int row, int column) const {
    const int first_row = row - row % kTileRows;
    return words_[kDepth - 1] + static_cast<size_t>(first_row) * (columns_ / kDepth) +
           column / kDepth * tile_rows(first_row) + (row - first_row) * kLineWords;
  }

  ByteLine* byte_line(int row, int column) const {
    const int first_row = row - row % kBandRows;
    return lines_ + static_cast<size_t>(first_row) * (columns_ / kRunValues) +
           column / kRunValues * band_rows(first_row) + (row - first_row);
  }

  // `column` and `count` are whole runs.
  HWY_INLINE void put(int row, int column, const float* values, int count) const {
    put_in_tiles(row, column, values, count);
    if (!has_lines()) return;
    put_in_lines(
        {values, kRunValues, byte_line(row, column), band_rows(row - row % kBandRows), count / kRunValues});
  }

  // The same for rows of one band.
  void put_rows(int first_row, int num_rows, int column, const float* values, ptrdiff_t stride,
                int count) const {
    for (int i = 0; i < num_rows; ++i) put_in_tiles(first_row + i, column, values + i * stride, count);
    for (int i = 0; i < count && has_lines(); i += kRunValues) {
      put_in_lines({values + i, stride, byte_line(first_row, column + i), 1, num_rows});
    }
  }

  // A whole row, after RMS norm.
  void put_normed(int row, const float* values, const float* gains, float epsilon) const {
    const float factor = inverse_rms(values, columns_, epsilon);
    constexpr int kPieceColumns = 1024;
    HWY_ALIGN float normed[kPieceColumns];
    for (int column = 0; column < columns_; column += kPieceColumns) {
      const int count = std::min(columns_ - column, kPieceColumns);
      scale(values + column, factor, gains + column, count, normed);
      put(row, column, normed, count);
    }
  }

 private:
  bool has_lines() const { return has_bytes() || uses_amx(); }

  HWY_INLINE void put_in_tiles(int row, int column, const float* values, int count) const {
    if ((depths_ & 3) == 0) return;
    const int line_stride = tile_rows(row - row % kTileRows);
    if ((depths_ & 1) != 0) {
      uint32_t* words = line<1>(row, column);
      for (int i = 0; i < count; i += kLineWords, words += line_stride * kLineWords) {
        for (int j = 0; j < kLineWords; j += kLanes)
          hn::StoreU(hn::BitCast(kWords, load(values + i + j)), kWords, words + j);
      }
    }
#if HWY_NATIVE_DOT_BF16
    if ((depths_ & 2) == 0 || uses_amx()) return;
    round_to_pairs({values, kRunValues, reinterpret_cast<ByteLine*>(line<2>(row, column)), line_stride,
                    count / kRunValues});
#endif
  }

  HWY_INLINE void put_in_lines(const RunSeries& runs) const {
#if HWY_NATIVE_DOT_BF16
    if (uses_amx()) return round_to_pairs(runs);
#endif
    round_to_bytes(runs, (depths_ & kPowerSteps) != 0);
  }

  std::array<uint32_t*, 2> words_;  // by depth
  ByteLine* lines_;
  int num_rows_;
  int columns_;
  Depths depths_;
};

// Room for one operand at a time. A form that is never used never becomes resident.
class OperandBuffer {
 public:
  OperandBuffer() = default;
  explicit OperandBuffer(size_t num_values)
      : floats_(num_values), pairs_(num_pairs(num_values)), lines_(num_lines(num_values)) {}
  static size_t bytes(size_t num_values) {
    return (num_values + num_pairs(num_values)) * sizeof(uint32_t) + num_lines(num_values) * sizeof(ByteLine);
  }

  Operand view(int num_rows, int columns, Depths depths) const {
    if (static_cast<size_t>(num_rows) * columns > floats_.span().size()) {
      throw Error("a product of {} rows and {} columns is larger than the back end was configured for",
                  num_rows, columns);
    }
    return {floats_.data(), pairs_.data(), lines_.data(), num_rows, columns, depths};
  }

 private:
  static size_t num_pairs(size_t num_values) { return Bf16Format::kDepth == 2 ? num_values / 2 : 0; }
  // AMX reads whole tiles, past the last row too.
  static size_t num_lines(size_t num_values) { return num_values / kRunValues + kBandRows; }

  Buffer<uint32_t> floats_;
  Buffer<uint32_t> pairs_;
  Buffer<ByteLine> lines_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
