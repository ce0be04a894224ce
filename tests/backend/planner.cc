#include "tests/backend/planner.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/step_rules.h"
#include "base/error.h"

namespace qwick::checks {

Planner::Planner(int num_slots, int num_pages, int max_length, bool has_own_memory)
    : max_length_(max_length),
      has_own_memory_(has_own_memory),
      slots_(num_slots),
      free_pages_(num_pages),
      page_users_(num_pages) {
  std::iota(free_pages_.begin(), free_pages_.end(), 0);
}

int Planner::take_page() {
  if (free_pages_.empty()) throw Error("the test has too few pages");
  std::swap(free_pages_[random_.below(free_pages_.size())], free_pages_.back());
  const int page = free_pages_.back();
  free_pages_.pop_back();
  return page;
}

void Planner::replace(int slot, Slot contents) {
  for (const int page : contents.pages) ++page_users_[page];
  for (const int page : slots_[slot].pages) {
    if (--page_users_[page] == 0) free_pages_.push_back(page);
  }
  slots_[slot] = std::move(contents);
}

void Planner::copy(const Turn& turn, StepPlan& plan) {
  Slot copy = slots_[turn.origin];
  const bool was_on_host = std::exchange(copy.is_on_host, turn.is_on_host && has_own_memory_);
  const auto route = copy.is_on_host ? Transfer::kToHost
                     : was_on_host   ? Transfer::kFromHost
                                     : Transfer::kOnDevice;
  // The host's numbers are shifted onto those of the device's other slots and pages, and past its last.
  const auto transfer = [&](Transfer::Kind kind, int from, int to) {
    plan.transfers.push_back({kind, route, was_on_host ? from + 1 : from, copy.is_on_host ? to + 1 : to});
  };
  if (turn.origin != turn.slot) transfer(Transfer::kSlot, turn.origin, turn.slot);

  const int final_length = std::max(copy.confirmed_length, copy.scanned_length);
  const int num_shared = route == Transfer::kOnDevice ? final_length / kPageTokens : 0;
  copy.pages.resize(ceil_div(copy.length, kPageTokens));
  for (int index = 0; index < std::ssize(copy.pages); ++index) {
    int& page = copy.pages[index];
    if (index >= num_shared) {
      const int original = std::exchange(page, take_page());
      transfer(Transfer::kPage, original, page);
    }
    if (turn.num_rows > 0) plan.pages.push_back({turn.slot, index, page});
  }
  replace(turn.slot, std::move(copy));
}

void Planner::add_sequence(const Turn& turn, StepPlan& plan) {
  if (turn.starts) replace(turn.slot, {});
  Slot& slot = slots_[turn.slot];
  slot.length -= turn.num_taken_back;
  if (slot.length < std::max(slot.confirmed_length, slot.scanned_length)) {
    throw Error("the test takes back confirmed tokens");
  }
  const int start_length = slot.length;
  const bool names_start =
      turn.starts || turn.num_taken_back > 0 || (turn.origin != kNoSlot && turn.slot % 2);

  // Over the slots, the host runs from always current to always as late as it may be.
  const bool is_short = turn.num_rows <= kMaxShortRows;
  const int lags[] = {0, kMaxShortRows, random_.below(kMaxShortRows + 1)};
  const int lag = is_short ? lags[turn.slot % 3] : 0;
  slot.confirmed_length = std::max(slot.confirmed_length, start_length - lag);
  const int end = start_length + std::max(turn.draft_depth, 0) + turn.num_rows;
  if (turn.draft_depth < 0) slot.length = end - turn.num_rejected;
  if (!is_short) slot.scanned_length = end;
  const int max_length = std::min(end + lag, max_length_);
  plan.draft_depth = turn.draft_depth;
  plan.sequences.push_back({.slot = turn.slot,
                            .first_row = static_cast<int32_t>(plan.tokens.size()),
                            .num_rows = turn.num_rows,
                            .start_length = names_start ? start_length : kContinue,
                            .confirmed_length = slot.confirmed_length,
                            .max_length = max_length,
                            .num_drafts = turn.num_drafts});
  plan.tokens.resize(plan.tokens.size() + turn.num_rows);

  for (int index = slot.pages.size(); index < ceil_div(max_length, kPageTokens); ++index) {
    slot.pages.push_back(take_page());
    ++page_users_[slot.pages.back()];
    plan.pages.push_back({turn.slot, index, slot.pages.back()});
  }
  for (const auto [num_rows, target] : turn.snapshots) {
    plan.snapshots.push_back({static_cast<int32_t>(plan.sequences.size() - 1), num_rows, target});
    const int length = start_length + num_rows;
    replace(target, {.length = length, .confirmed_length = length, .pages = slot.pages});
  }
}

StepPlan Planner::plan(const Step& step) {
  StepPlan plan;
  for (const Turn& turn : step) {
    if (turn.origin != kNoSlot) copy(turn, plan);
  }
  for (const Turn& turn : step) {
    if (turn.num_rows > 0) add_sequence(turn, plan);
  }
  return plan;
}

}  // namespace qwick::checks
