#include "media/filter.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "base/numbers.h"

namespace qwick {
namespace {

constexpr int kMaxFractionBits = 22;  // so that a sum fits 32 bits

int round_half_up(double value) { return static_cast<int>(std::floor(value + 0.5)); }

// Keys' kernel, with a = -0.5.
double cubic(double distance) {
  const double x = std::abs(distance);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

}  // namespace

Filter::Filter(int num_inputs, int num_outputs, bool is_mirrored)
    : num_outputs(num_outputs),
      is_identity(num_inputs == num_outputs),
      starts(round_up(num_outputs, kOutputsAtOnce)),
      counts(starts.size()) {
  const double scale = static_cast<double>(num_inputs) / num_outputs;
  const double support = is_identity ? 0.5 : 2 * std::max(scale, 1.0);
  const double narrowing = std::min(1 / scale, 1.0);
  for (int output = 0; output < num_outputs; ++output) {
    const double centre = scale * (output + 0.5);
    starts[output] = std::max(round_half_up(centre - support), 0);
    counts[output] = std::min(round_half_up(centre + support), num_inputs) - starts[output];
  }
  num_taps = round_up(std::ranges::max(counts), 2);

  std::vector<double> exact(starts.size() * num_taps);
  for (int output = 0; output < num_outputs; ++output) {
    const size_t place = is_mirrored ? num_outputs - 1 - output : output;
    const auto taps = std::span(exact).subspan(place * num_taps, counts[output]);
    double sum = 0;
    for (int tap = 0; tap < counts[output]; ++tap) {
      taps[tap] = cubic((starts[output] + tap - scale * (output + 0.5) + 0.5) * narrowing);
      sum += taps[tap];
    }
    for (double& weight : taps) weight /= sum;
    if (is_mirrored) {
      std::reverse(taps.begin(), taps.end());
      starts[output] = num_inputs - starts[output] - counts[output];
    }
  }
  if (is_mirrored) {
    std::reverse(starts.begin(), starts.begin() + num_outputs);
    std::reverse(counts.begin(), counts.begin() + num_outputs);
  }

  const double largest = std::ranges::max(exact);
  while (fraction_bits < kMaxFractionBits &&
         std::lround(largest * (2 << fraction_bits)) <= std::numeric_limits<int16_t>::max()) {
    ++fraction_bits;
  }
  weights.reserve(exact.size());
  for (const double weight : exact) {
    weights.push_back(static_cast<int16_t>(std::lround(weight * (1 << fraction_bits))));
  }
}

}  // namespace qwick
