#pragma once

#include <array>
#include <utility>

#include "quant/integer_blocks.h"

namespace qwick {

constexpr int integer_index(WeightFormat format) {
  return static_cast<int>(format) - static_cast<int>(WeightFormat::kInt8Row);
}

// An array, by integer_index, of what make.operator()<format>() gives.
template <typename Make>
constexpr auto for_integer_formats(Make make) {
  constexpr int kFirst = static_cast<int>(WeightFormat::kInt8Row);
  return [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    return std::array{make.template operator()<WeightFormat{kFirst + kIndex}>()...};
  }
  (std::make_integer_sequence<int, kNumWeightFormats - kFirst>());
}

// One run of each of several rows: an IntegerRun whose every field has the rows side by side.
struct RunBand {
  static constexpr int kMaxRows = 32;

  uint32_t codes[kRunValues / 4][kMaxRows];
  float unit[kMaxRows];
  int scales[2][kMaxRows];
  float offset_unit[kMaxRows];
  int offsets[2][kMaxRows];
};

// Decodes the run that begins at `column`, for `num_rows` rows of stored blocks.
void decode_band(WeightFormat format, const std::byte* rows, size_t row_bytes, int num_rows, int column,
                 RunBand& band);

}  // namespace qwick
