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

// Integer kernels and AMX take rows in bands, which are whole tiles of either.
constexpr int kBandRows = 96;
// With fewer rows, AMX does not repay the expanding of weights.
constexpr int kFewestAmxRows = 24;

// The forms in which a product's weights want their activations: a set of depths, 1, 2 and 4 being its bits.
using Depths = int;
// With this bit too, and enough rows, AMX takes over from the kernels of depths 2 and 4.
constexpr Depths kAmxAllowed = 8;

// A run of one row's activations, rounded to int8. For AMX it holds them in BF16 instead.
struct alignas(kCacheLineBytes) ByteLine {
  static constexpr int kValues = 32;

  uint32_t words[kValues / 4];
  float step_size;  // of the rounding
  // These are of the whole run, of its first half, and of its second.
  float sums[3];      // of the rounded values
  int32_t biases[3];  // -128 times the sums of the bytes, for weights that are made unsigned

  HWY_INLINE void round(const float* values) {
    constexpr int kVectors = kValues / kLanes;
    // As integers the magnitudes keep their order, and a NaN is the largest.
    Ints largest = hn::Zero(kInts);
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i)
      largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(load(values + i * kLanes))));
    const Floats step = hn::Mul(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, largest)), splat(1.F / 127));
    const Floats factor = hn::Div(splat(1), hn::Max(step, splat(1e-30F)));

    const hn::Rebind<int8_t, decltype(kInts)> bytes;
    Ints halves = hn::Zero(kInts);  // the first's sum in the lower 16 bits
    HWY_UNROLL(8)
    for (int i = 0; i < kVectors; ++i) {
      const Ints rounded = hn::NearestInt(hn::Mul(load(values + i * kLanes), factor));
      hn::StoreU(hn::DemoteTo(bytes, rounded), bytes, reinterpret_cast<int8_t*>(words) + i * kLanes);
      halves = hn::Add(halves, 2 * i < kVectors ? rounded : hn::ShiftLeft<16>(rounded));
    }
    const auto both = static_cast<uint32_t>(hn::ReduceSum(kInts, halves));
    const int first = static_cast<int16_t>(both);
    const int second = static_cast<int16_t>((both - first) >> 16);
    step_size = hn::GetLane(step);
    set_sum(0, first + second);
    set_sum(1, first);
    set_sum(2, second);
  }

  HWY_INLINE void set_sum(int index, int sum) {
    sums[index] = step_size * static_cast<float>(sum);
    biases[index] = -128 * sum;
  }
};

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
            lines_ + offset / ByteLine::kValues,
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
    return lines_ + static_cast<size_t>(first_row) * (columns_ / ByteLine::kValues) +
           column / ByteLine::kValues * band_rows(first_row) + (row - first_row);
  }

  // `column` and `count` are multiples of 32.
  HWY_INLINE void put(int row, int column, const float* values, int count) const {
    const int line_stride = tile_rows(row - row % kTileRows) * kLineWords;
    if ((depths_ & 1) != 0) {
      uint32_t* words = line<1>(row, column);
      for (int i = 0; i < count; i += kLineWords, words += line_stride) {
        for (int j = 0; j < kLineWords; j += kLanes)
          hn::StoreU(hn::BitCast(kWords, load(values + i + j)), kWords, words + j);
      }
    }
    const int run_lines = band_rows(row - row % kBandRows);
#if HWY_NATIVE_DOT_BF16
    const auto put_pairs = [&](uint32_t* words, int stride) HWY_ATTR {
      const hn::ScalableTag<hwy::bfloat16_t> pairs;
      for (int i = 0; i < count; i += 2 * kLineWords, words += stride) {
        const auto rounded = hn::OrderedDemote2To(pairs, load(values + i), load(values + i + kLanes));
        hn::StoreU(hn::BitCast(kWords, rounded), kWords, words);
      }
    };
    if (uses_amx()) return put_pairs(byte_line(row, column)->words, run_lines * kLineWords);
    if ((depths_ & 2) != 0) put_pairs(line<2>(row, column), line_stride);
#endif
    if (!has_bytes()) return;
    ByteLine* line = byte_line(row, column);
    for (int i = 0; i < count; i += ByteLine::kValues, line += run_lines) line->round(values + i);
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
  static size_t num_lines(size_t num_values) { return num_values / ByteLine::kValues + kBandRows; }

  Buffer<uint32_t> floats_;
  Buffer<uint32_t> pairs_;
  Buffer<ByteLine> lines_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
