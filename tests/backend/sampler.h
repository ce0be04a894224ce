#pragma once

#include <array>
#include <set>
#include <vector>

#include "tests/backend/planner.h"
#include "tests/backend/reference.h"
#include "tests/backend/rig.h"

namespace qwick::checks {

// Where a row's own token comes from, if it is a draft: it is or is not what the row before should draw, or
// the last draft steps drew it.
enum class Guess { kNone, kRight, kWrong, kDrafted };

// One row of a step. Those of a slot are consecutive: scored ones, then one that samples, then its drafts.
struct Draw {
  int slot = 0;
  std::vector<float> logits;
  Sampling sampling;
  std::vector<LogitBias> biases;
  int num_top_logprobs = -1;
  TokenId target = kSample;
  std::vector<bool> mask;  // empty for none
  Guess guess = Guess::kNone;
};

// Runs steps with given logits, follows each slot's history, and checks every result.
class Sampler {
 public:
  Sampler(Rig& rig, Verdict& verdict, int num_slots);

  // The slot starts again in the next step.
  void restart(int slot, History history);
  std::vector<TokenResult> step(const std::vector<Draw>& draws, int draft_depth = -1);

 private:
  // What a row's draw depends on, if every draft before it stays.
  struct Context {
    History history;
    int position = 0;
  };

  StepPlan plan_step(const std::vector<Draw>& draws, int draft_depth);
  std::vector<Context> fill_drafts(const std::vector<Draw>& draws, StepPlan& plan) const;
  void reset_history(int slot, StepPlan& plan) const;

  Rig& rig_;
  Verdict& verdict_;
  Planner planner_;
  std::vector<History> histories_;
  std::vector<std::array<TokenId, kMaxDrafts>> drafts_;
  std::set<int> restarted_;
  int num_steps_ = 0;
};

// Runs a case on each back end. A slot may sample `max_draws` rows in a step.
void check_sampling(const std::string& name, int vocab_size, int num_slots,
                    const std::function<void(Sampler&, Verdict&)>& run, int max_draws = 1);

}  // namespace qwick::checks
