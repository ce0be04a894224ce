#include "tests/backend/planner.h"

#include <algorithm>
#include <numeric>

#include "backend/step_rules.h"
#include "base/error.h"

namespace qwick::checks {

Planner::Planner(int num_slots, int num_pages, int max_length)
    : max_length_(max_length), slots_(num_slots), free_pages_(num_pages) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
}

StepPlan Planner::plan(const Step& step) {
  StepPlan plan;
  for (const Turn& turn : step) {
    Slot& slot = slots_[turn.slot];
    if (turn.starts) {
      free_pages_.insert(free_pages_.end(), slot.pages.begin(), slot.pages.end());
      slot = {};
    }
    // Over the slots, the host runs from always current to always as late as it may be.
    const bool is_short = turn.num_rows <= kMaxShortRows;
    const int lags[] = {0, kMaxShortRows, random_.below(kMaxShortRows + 1)};
    const int lag = is_short ? lags[turn.slot % 3] : 0;
    slot.confirmed_length = std::max(slot.confirmed_length, slot.length - lag);
    slot.length += turn.num_rows;
    const int max_length = std::min(slot.length + lag, max_length_);
    plan.sequences.push_back({.slot = turn.slot,
                              .first_row = static_cast<int32_t>(plan.tokens.size()),
                              .num_rows = turn.num_rows,
                              .starts = turn.starts,
                              .confirmed_length = slot.confirmed_length,
                              .max_length = max_length});
    plan.tokens.resize(plan.tokens.size() + turn.num_rows);

    for (int index = slot.pages.size(); index < ceil_div(max_length, kPageTokens); ++index) {
      if (free_pages_.empty()) throw Error("the test has too few pages");
      std::swap(free_pages_[random_.below(free_pages_.size())], free_pages_.back());
      slot.pages.push_back(free_pages_.back());
      free_pages_.pop_back();
      plan.pages.push_back({turn.slot, index, slot.pages.back()});
    }
  }
  return plan;
}

}  // namespace qwick::checks
