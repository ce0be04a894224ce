#include "engine/pacer.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>

namespace qwick {
namespace {

// The rest is for what a prediction misses.
constexpr double kAimedShare = 0.8;
// In any model, a row's products take as long as its attention to this many keys, or longer.
constexpr int kLeastReach = 4096;

double reach_of(int position) { return static_cast<double>(position) + kLeastReach; }

}  // namespace

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Pacer::Pacer(double max_pause_seconds) : aim_seconds_(kAimedShare * max_pause_seconds) {}

double Pacer::round_seconds(double waited_seconds) const {
  return std::max(aim_seconds_ - waited_seconds, aim_seconds_ / 4);
}

// Beside the whole chunks of a long prompt, a picture still gets half of the time.
double Pacer::slice_seconds(bool has_replies) const {
  return std::max(aim_seconds_ / 2, has_replies ? 0 : last_round_seconds_);
}

size_t Pacer::range_of(int position) {
  return std::min<size_t>(std::bit_width(static_cast<unsigned>(position / kLeastReach + 1)) - 1,
                          kNumRanges - 1);
}

double Pacer::row_seconds(int position) const {
  const auto bound = [&](const Measure& measure) {
    return measure.row_seconds * std::max(reach_of(position) / measure.reach, 1.0);
  };
  if (const Measure& own = measures_[range_of(position)]; own.reach > 0) return bound(own);
  double least = 0;
  for (const Measure& measure : measures_) {
    if (measure.reach > 0 && (least == 0 || bound(measure) < least)) least = bound(measure);
  }
  return least;
}

// Each range of positions takes its share of the error.
void Pacer::record_round(std::span<const Chunk> chunks, double seconds) {
  last_round_seconds_ = seconds;
  if (chunks.empty() || seconds <= 0) return;
  struct Sums {
    double rows = 0;
    double reach = 0;
    double seconds = 0;
  };
  std::array<Sums, kNumRanges> sums;
  const bool is_first = row_seconds(0) == 0;
  double expected = 0;
  for (const auto [position, num_rows] : chunks) {
    const double part = num_rows * (is_first ? seconds : row_seconds(position));
    Sums& sum = sums[range_of(position)];
    sum = {sum.rows + num_rows, sum.reach + num_rows * reach_of(position), sum.seconds + part};
    expected += part;
  }
  // A short round may be mostly what any round costs, so it cannot show that rows have become slower.
  if (!is_first && seconds > expected && seconds < aim_seconds_ / 2) return;
  for (size_t range = 0; range < kNumRanges; ++range) {
    const Sums& sum = sums[range];
    if (sum.rows == 0) continue;
    const double share = is_first ? 1 : sum.seconds / expected;
    measures_[range] = {sum.reach / sum.rows, sum.seconds / sum.rows * std::pow(seconds / expected, share)};
  }
}

}  // namespace qwick
