#pragma once

#include <vector>

#include "backend/step_plan.h"
#include "tests/backend/table.h"

namespace qwick::checks {

// What one sequence brings to a step.
struct Turn {
  int slot = 0;
  int num_rows = 0;
  bool starts = false;
};
using Step = std::vector<Turn>;

// Plans steps as awkwardly as an engine may: pages are scattered and reused, and the confirmed length and the
// bound on the length are sometimes as far from the length as they may be. Every token is 0.
class Planner {
 public:
  Planner(int num_slots, int num_pages, int max_length);

  StepPlan plan(const Step& step);
  int length(int slot) const { return slots_[slot].length; }

 private:
  struct Slot {
    int length = 0;
    int confirmed_length = 0;
    std::vector<int> pages;
  };

  Random random_{1};
  int max_length_;
  std::vector<Slot> slots_;
  std::vector<int> free_pages_;
};

}  // namespace qwick::checks
