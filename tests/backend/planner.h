#pragma once

#include <vector>

#include "backend/step_plan.h"
#include "tests/backend/table.h"

namespace qwick::checks {

constexpr int kNoSlot = -1;

struct Snapshot {
  int num_rows = 0;
  int slot = 0;
};

// What one sequence brings to a step. The fields take effect in the order of `origin`, `num_taken_back`, the
// rows, `num_rejected`.
struct Turn {
  int slot = 0;
  int num_rows = 0;  // 0 for a mere copy
  bool starts = false;
  int origin = kNoSlot;     // goes on from what this slot holds; its own number, to go on from a snapshot
  bool is_on_host = false;  // the copy lies in the host's memory, where the device has its own
  int num_taken_back = 0;
  int draft_depth = -1;  // the same for all turns of a step
  int num_drafts = 0;
  int num_rejected = 0;
  std::vector<Snapshot> snapshots;
};
using Step = std::vector<Turn>;

// Plans steps as awkwardly as an engine may: pages are scattered, shared and reused, and the confirmed length
// and the bound on the length are sometimes as far from the length as they may be. Every token is 0.
class Planner {
 public:
  Planner(int num_slots, int num_pages, int max_length, bool has_own_memory = false);

  StepPlan plan(const Step& step);
  // For drafts whose fate the turn did not know.
  void reject(int slot, int num_drafts) { slots_[slot].length -= num_drafts; }
  int length(int slot) const { return slots_[slot].length; }

 private:
  struct Slot {
    int length = 0;
    int confirmed_length = 0;
    int scanned_length = 0;  // up to the end of its last long turn
    bool is_on_host = false;
    std::vector<int> pages;
  };

  int take_page();
  void replace(int slot, Slot contents);
  void copy(const Turn& turn, StepPlan& plan);
  void add_sequence(const Turn& turn, StepPlan& plan);

  Random random_{1};
  int max_length_;
  bool has_own_memory_;
  std::vector<Slot> slots_;
  std::vector<int> free_pages_;
  std::vector<int> page_users_;
};

}  // namespace qwick::checks
