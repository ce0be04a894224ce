#pragma once

// How the integer formats, and FP8 with row scales, lie on the card: the file's bits and no others, in the
// order in which a warp feeds them to the tensor cores.
//
// A matrix is a list of panels of kRows rows, and a panel a list of blocks of kColumns columns. A block is
// its units, its scales, and the codes of kSteps steps. Lane 4 g + t of a warp decodes rows 2 g and 2 g + 1.
// A step gives it four quarters, each a run of one row, and of each octet of a run it takes values 2 t and 2
// t + 1. It also works out the scales of step t, and looks up the codebook's point for octet t.

#include "quant/integer_blocks.h"

namespace qwick::cuda {

constexpr bool is_packed(WeightFormat format) {
  return is_integer(format) || format == WeightFormat::kFp8Row;
}

namespace packed {

constexpr int kRows = 16;
constexpr int kColumns = 256;
constexpr int kStepColumns = 64;
constexpr int kSteps = kColumns / kStepColumns;
constexpr int kLanes = 32;

enum class Unit {
  kNone,
  kExponent,  // the exponent of an FP32
  kHalf,      // an F16
  kHalves,    // that, and an F16 for the offsets
  kGroup,     // an FP32 whose lowest byte is the zero point instead
};

// All codebooks as one list of points, a nibble for each code. The rarest come last.
constexpr int kIq2XxsPoints = 0;
constexpr int kIq3XxsPoints = kIq2XxsPoints + 256;
constexpr int kIq2XsPoints = kIq3XxsPoints + 256;
constexpr int kIq3SPoints = kIq2XsPoints + 512;
constexpr int kIq2SPoints = kIq3SPoints + 512;
constexpr int kIq1Points = kIq2SPoints + 1024;
constexpr int kNumPoints = kIq1Points + 2048;

struct Codebook {
  int first_point = 0;
  int index_bits = 0;  // 0 if the format has no codebook
  int point_values = 8;
  int octet_signs = 0;  // 8; 7, with the last implied; 1 for all values; or 0 if the run's offset holds it

  constexpr int end_point() const { return index_bits == 0 ? 0 : first_point + (1 << index_bits); }
  constexpr int octet_points() const { return 8 / point_values; }
  // The low bits of a code that a point gives. The next is the sign.
  constexpr int code_bits() const { return point_values == 8 ? 2 : 3; }
};

struct Layout {
  Unit unit = Unit::kNone;
  int unit_columns = kColumns;  // that share a unit
  int unit_divisor = 1;         // of the stored F16
  int scale_bits = 0;
  int least_scale = 1;
  int scale_step = 1;
  int offset_bits = 0;
  Codebook codebook;
  IntegerTraits traits;

  constexpr int unit_bits() const {
    return unit == Unit::kNone ? 0 : unit == Unit::kExponent ? 8 : unit == Unit::kHalf ? 16 : 32;
  }
  constexpr int run_scales() const { return traits.scale_values == 16 ? 2 : 1; }
  constexpr bool has_codebook() const { return codebook.index_bits > 0; }
  // Codes of 3, 5 and 6 bits are two planes.
  constexpr int low_bits() const { return static_cast<int>(std::bit_floor<unsigned>(traits.code_bits)); }

  // The bits of a lane's records.
  constexpr int scale_record_bits() const { return 4 * run_scales() * (scale_bits + offset_bits); }
  constexpr int code_record_bits() const {
    return has_codebook() ? 4 * (codebook.octet_signs + codebook.octet_points() * codebook.index_bits)
                          : 32 * traits.code_bits;
  }

  constexpr int units_bytes() const { return kRows * (kColumns / unit_columns) * unit_bits() / 8; }
  constexpr int header_bytes() const { return units_bytes() + kLanes * scale_record_bits() / 8; }
  constexpr int step_bytes() const { return kLanes * code_record_bits() / 8; }
  constexpr int block_bytes() const { return header_bytes() + kSteps * step_bytes(); }

  // Where things start in a record.
  constexpr int scale_at(int quarter, int half) const {
    return (4 * half + quarter) * (scale_bits + offset_bits);
  }
  constexpr int index_at(int quarter, int point) const {
    return 4 * codebook.octet_signs + (quarter * codebook.octet_points() + point) * codebook.index_bits;
  }
  // A plane's words are shared by sets of four codes, which have a byte each.
  constexpr int plane_at(int bits, int set) const { return set / (8 / bits) * 32 + set % (8 / bits) * bits; }
  // Code `index` of the lane's eight in a quarter. Codes that index a table are nibbles in their order. Other
  // nibbles lie so that one mask takes a pair.
  constexpr int code_at(int bits, int quarter, int index) const {
    if (traits.has_table) return 32 * quarter + 4 * index;
    const int byte = traits.code_bits == 4 ? index % 2 * 2 + index / 2 % 2 : index % 4;
    return plane_at(bits, quarter / 2 * 4 + index / 4 * 2 + quarter % 2) + 8 * byte;
  }
};

constexpr Layout layout_of(WeightFormat format) {
  using enum WeightFormat;
  const auto with_codebook = [](int divisor, int scale_bits, Codebook codebook) {
    return Layout{Unit::kHalf, kColumns, divisor, scale_bits, 1, 2, codebook.octet_signs == 0 ? 1 : 0,
                  codebook};
  };
  Layout layout;
  switch (format) {
    case kInt4Group32:
    case kInt8Group32: layout = {Unit::kGroup, 32}; break;
    case kInt4Group128:
    case kInt8Group128: layout = {Unit::kGroup, 128}; break;
    case kQ40:
    case kQ50:
    case kQ80:
    case kIq4Nl: layout = {Unit::kHalf, 32}; break;
    case kQ41:
    case kQ51: layout = {Unit::kHalves, 32}; break;
    case kMxfp4: layout = {Unit::kExponent, 32}; break;
    case kQ2K: layout = {.unit = Unit::kHalves, .scale_bits = 4, .least_scale = 0, .offset_bits = 4}; break;
    case kQ4K:
    case kQ5K: layout = {.unit = Unit::kHalves, .scale_bits = 6, .least_scale = 0, .offset_bits = 6}; break;
    case kQ3K:
    case kIq4Xs: layout = {.unit = Unit::kHalf, .scale_bits = 6, .least_scale = -32}; break;
    case kQ6K: layout = {.unit = Unit::kHalf, .scale_bits = 8, .least_scale = -128}; break;
    case kIq1S: layout = with_codebook(8, 3, {kIq1Points, 11, 8, 0}); break;
    case kIq1M: layout = with_codebook(8, 3, {kIq1Points, 11, 8, 1}); break;
    case kIq2Xxs: layout = with_codebook(8, 4, {kIq2XxsPoints, 8, 8, 7}); break;
    case kIq2Xs: layout = with_codebook(8, 4, {kIq2XsPoints, 9, 8, 7}); break;
    case kIq2S: layout = with_codebook(8, 4, {kIq2SPoints, 10, 8, 8}); break;
    case kIq3Xxs: layout = with_codebook(4, 4, {kIq3XxsPoints, 8, 4, 7}); break;
    case kIq3S: layout = with_codebook(1, 4, {kIq3SPoints, 9, 4, 8}); break;
    default: break;
  }
  layout.traits = integer_traits(format);
  return layout;
}

// The lanes' records are cut into slices of a power of two bits, widest first, and each slice lies beside the
// same one of the other lanes. This is the slice that starts with `bits_left` to go.
constexpr int slice_bits(int bits_left) {
  return bits_left >= 128 ? 128 : static_cast<int>(std::bit_floor<unsigned>(bits_left));
}

}  // namespace packed
}  // namespace qwick::cuda
