#include "tests/backend/verdict.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace qwick::checks {
namespace {

constexpr float kValueDeviations = 6;
constexpr float kRowDeviations = 2;
constexpr size_t kMaxDetailedSteps = 2;
constexpr size_t kMaxNamedSteps = 10;
constexpr size_t kMaxRanges = 5;

// Such as "0-63 128 of 576". Marks up to `gap` apart are one range.
std::string ranges_of(const std::vector<bool>& marks, int gap) {
  std::vector<std::pair<int, int>> ranges;
  for (int i = 0; i < std::ssize(marks); ++i) {
    if (!marks[i]) continue;
    if (ranges.empty() || i - ranges.back().second > gap) ranges.emplace_back(i, i);
    ranges.back().second = i;
  }
  std::string text;
  for (size_t i = 0; i < ranges.size(); ++i) {
    const auto [first, last] = ranges[i];
    if (i < kMaxRanges || i + 1 == ranges.size()) {
      text += first == last ? fmt::format("{} ", first) : fmt::format("{}-{} ", first, last);
    } else if (i == kMaxRanges) {
      text += "... ";
    }
  }
  return fmt::format("{}of {}", text, marks.size());
}

}  // namespace

Verdict::~Verdict() {
  // --gtest_output=json shows how much room each case has.
  if (worst_ratio_ > 0) testing::Test::RecordProperty(name_, fmt::format("{:.2f}", worst_ratio_));
  if (failed_steps_.empty()) return;
  if (failed_steps_.size() > kMaxDetailedSteps) {
    const auto named = std::span(failed_steps_).first(std::min(failed_steps_.size(), kMaxNamedSteps));
    details_ += fmt::format("\n  {} failures: {}", failed_steps_.size(),
                            fmt::join(named.subspan(kMaxDetailedSteps), "; "));
  }
  ADD_FAILURE_AT("backend_test", -1) << name_ << details_;
}

void Verdict::fail(const std::string& step, const std::string& details) {
  failed_steps_.push_back(step);
  if (failed_steps_.size() <= kMaxDetailedSteps) details_ += fmt::format("\n  {}: {}", step, details);
}

void Verdict::compare(const std::string& step, const Table& actual, const Estimate& expected) {
  const Table& exact = expected.exact;
  if (actual.rows != exact.rows || actual.columns != exact.columns) {
    return fail(step, fmt::format("got {} x {} values, want {} x {}", actual.rows, actual.columns, exact.rows,
                                  exact.columns));
  }
  std::vector<bool> wrong_rows(exact.rows);
  std::vector<bool> wrong_columns(exact.columns);
  int num_compared = 0;
  int num_wrong = 0;
  int num_not_finite = 0;
  float worst_value = 0;
  float worst_row = 0;
  std::pair<int, int> worst_place;
  for (int row = 0; row < exact.rows; ++row) {
    double squares = 0;
    for (int column = 0; column < exact.columns; ++column) {
      if (std::isnan(exact[row][column])) continue;
      ++num_compared;
      const float value = actual[row][column];
      const float deviation = std::sqrt(expected.variance[row][column]) + std::numeric_limits<float>::min();
      const bool is_finite = std::isfinite(value);
      const float error = is_finite ? std::abs(value - exact[row][column]) / deviation : 0;
      squares += double{error} * error;
      if (error / kValueDeviations > worst_value) {
        worst_value = error / kValueDeviations;
        worst_place = {row, column};
      }
      if (is_finite && error <= kValueDeviations) continue;
      ++num_wrong;
      num_not_finite += is_finite ? 0 : 1;
      wrong_rows[row] = wrong_columns[column] = true;
    }
    const float row_ratio = std::sqrt(squares / exact.columns) / kRowDeviations;
    worst_row = std::max(worst_row, row_ratio);
    if (row_ratio > 1) wrong_rows[row] = true;
  }
  if (num_compared == 0 && exact.rows > 1) return fail(step, "the reference is all NaN");
  worst_ratio_ = std::max({worst_ratio_, worst_value, worst_row});
  if (num_wrong == 0 && worst_row <= 1) return;
  const auto [row, column] = worst_place;
  fail(step,
       fmt::format("{} wrong ({} not finite) in rows {}, columns {}; worst {:.3g}x at [{},{}]: {:.4g} for "
                   "{:.4g}; worst row {:.3g}x",
                   num_wrong, num_not_finite, ranges_of(wrong_rows, 1), ranges_of(wrong_columns, 8),
                   worst_value, row, column, actual[row][column], exact[row][column], worst_row));
}

}  // namespace qwick::checks
