#pragma once

#include <functional>
#include <string>
#include <vector>

#include "tests/backend/rig.h"
#include "tests/backend/scripts.h"

namespace qwick::checks {

struct PlayedStep {
  std::string name;
  const Table& input;
  const Estimate& expected;
  bool is_draft = false;
};

// A script with its inputs drawn and its outputs known.
class MixerCase {
 public:
  // Takes a sequence's next rows and gives their outputs. A copy goes on by itself.
  using Reference = std::function<Estimate(const Table&)>;

  // Each sequence gets a copy of `fresh`. `draw` makes that many input rows.
  template <typename Mixer>
  MixerCase(const Script& script, Mixer fresh, const std::function<Table(int)>& draw) : script_(script) {
    solve([fresh](const Table& rows) mutable { return fresh.step(rows); }, draw);
  }

  const StepLimits& limits() const { return limits_; }
  int num_pages() const { return (limits_.num_slots + 1) * ceil_div(limits_.max_length, kPageTokens); }

  // Calls `body` inside each step, with the input in `in` and NaN in `out`.
  void play(Rig& rig, const Buffer& in, const Buffer& out,
            const std::function<void(const PlayedStep&)>& body) const;

 private:
  struct SolvedStep {
    std::vector<int> positions;  // of each sequence's first row
    Table input;
    Estimate output;
  };

  void solve(const Reference& fresh, const std::function<Table(int)>& draw);

  const Script& script_;
  StepLimits limits_;
  std::vector<SolvedStep> solved_;
};

}  // namespace qwick::checks
