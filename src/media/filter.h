#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace qwick {

// Antialiased bicubic resampling along one axis. Its weights are rounded as PyTorch rounds them for 8-bit
// pictures, so the results are equal.
struct Filter {
  static constexpr int kOutputsAtOnce = 4;  // the tables are filled up to a multiple of this

  // A mirrored filter is for an axis that is stored backwards. Its output is backwards too.
  Filter(int num_inputs, int num_outputs, bool is_mirrored);

  const int16_t* weights_of(int output) const {
    return weights.data() + static_cast<size_t>(output) * num_taps;
  }

  int num_outputs;
  bool is_identity;
  int num_taps = 0;         // the most that any output has, made even
  int fraction_bits = 0;    // of the weights
  std::vector<int> starts;  // each output's first input
  std::vector<int> counts;
  std::vector<int16_t> weights;  // [outputs, num_taps], with zeros past each count
};

// Both kernels may read and write this far past the end of a row.
inline size_t slack_bytes(const Filter& filter) { return 3 * filter.num_taps + 64; }

// Resamples one row of RGB pixels.
void filter_row(const Filter& filter, const uint8_t* row, uint8_t* out);

// Makes one output row from its input rows. If their count is odd, `rows` has any row after them.
void mix_rows(const Filter& filter, int output, const uint8_t* const* rows, size_t row_bytes, uint8_t* out);

}  // namespace qwick
