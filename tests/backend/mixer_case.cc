#include "tests/backend/mixer_case.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

// A reference that can lose its last tokens, by running the others again from an earlier copy.
class Sequence {
 public:
  Sequence() = default;
  explicit Sequence(const MixerCase::Reference& fresh) : settled_(fresh), current_(fresh) {}

  Estimate step(const Table& rows) {
    recent_.append(rows);
    return current_(rows);
  }

  void keep(int num_tokens) {
    const int num_recent = num_tokens - num_settled_;
    if (num_recent == recent_.rows) return;
    const int num_settling = std::max(num_recent - kRingTokens, 0);
    if (num_settling > 0) settled_(recent_.slice(0, num_settling));
    num_settled_ += num_settling;
    recent_ = recent_.slice(num_settling, num_recent - num_settling);
    current_ = settled_;
    if (recent_.rows > 0) current_(recent_);
  }

 private:
  MixerCase::Reference settled_;
  int num_settled_ = 0;
  Table recent_;
  MixerCase::Reference current_;
};

Step sequences_of(Step step) {
  std::erase_if(step, [](const Turn& turn) { return turn.num_rows == 0; });
  return step;
}

// Such as "step 3 [0:1@70 2:9@0 5>1:2@64]": the slot copied if any, the slot, its rows and its first
// position.
std::string describe(int index, const Step& turns, const std::vector<int>& positions) {
  constexpr size_t kMaxShown = 6;
  std::string text;
  for (size_t i = 0; i < std::min(turns.size(), kMaxShown); ++i) {
    const Turn& turn = turns[i];
    const std::string origin = turn.origin == kNoSlot ? "" : fmt::format("{}>", turn.origin);
    text += fmt::format(" {}{}:{}@{}", origin, turn.slot, turn.num_rows, positions[i]);
  }
  if (turns.size() > kMaxShown) text += fmt::format(" +{}", turns.size() - kMaxShown);
  return fmt::format("{}step {} [{}]", turns[0].draft_depth >= 0 ? "draft " : "", index, text.substr(1));
}

// Gives the plan its tokens, and returns logits that reject just the drafts that the turns name.
Table fill_tokens(const Step& turns, const std::vector<int>& positions, int vocab_size, StepPlan& plan) {
  Table logits;
  for (size_t i = 0; i < turns.size(); ++i) {
    const Turn& turn = turns[i];
    const int first_row = plan.sequences[i].first_row;
    const bool samples = turn.num_drafts > 0 || turn.draft_depth >= 0;
    for (int row = 0; row < turn.num_rows; ++row) {
      plan.tokens[first_row + row] = token_at(positions[i] + row);
      if (!samples || row < turn.num_rows - turn.num_drafts - 1) continue;
      plan.logit_rows.push_back({.row = first_row + row, .sampling = {.temperature = 0}});
      const bool rejects_next = turn.draft_depth < 0 && row == turn.num_rows - turn.num_rejected - 1;
      Table drawn(1, vocab_size);
      drawn[0][token_at(positions[i] + row + 1) + (rejects_next ? 1 : 0)] = 1;
      logits.append(drawn);
    }
  }
  return logits;
}

void add_pictures(const std::vector<int>& positions, int hidden_size, StepPlan& plan) {
  bool has_shifts = false;
  for (size_t i = 0; i < positions.size(); ++i) {
    for (int row = 0; row < plan.sequences[i].num_rows; ++row) {
      const int position = positions[i] + row;
      has_shifts |= plan.rope_shifts.emplace_back(shift_at(position)).axes[0] != 0;
      if (!is_in_picture(position)) continue;
      plan.embedded_rows.push_back(plan.sequences[i].first_row + row);
      for (int column = 0; column < hidden_size; ++column) {
        plan.embeddings.push_back(float_to_bf16(picture_embedding(position, column)));
      }
    }
  }
  if (!has_shifts) plan.rope_shifts.clear();
}

// The rig's table of embeddings is all zeros.
Table embedded(const StepPlan& plan, int hidden_size) {
  Table rows(static_cast<int>(plan.tokens.size()), hidden_size);
  for (size_t i = 0; i < plan.embeddings.size(); ++i) {
    rows[plan.embedded_rows[i / hidden_size]][i % hidden_size] = bf16_to_float(plan.embeddings[i]);
  }
  return rows;
}

}  // namespace

void MixerCase::solve(const Reference& fresh, const std::function<Table(int)>& draw) {
  std::map<int, Sequence> sequences;
  std::map<int, int> lengths;
  int broken_slot = script_.broken_slot;
  for (const Step& step : script_.steps) {
    for (const Turn& turn : step) {
      if (turn.origin == kNoSlot) continue;
      sequences[turn.slot] = sequences.at(turn.origin);
      lengths[turn.slot] = lengths.at(turn.origin);
    }
    SolvedStep& solved = solved_.emplace_back();
    int num_logit_rows = 0;
    for (const Turn& turn : sequences_of(step)) {
      if (turn.starts && turn.slot == broken_slot && sequences.contains(turn.slot)) broken_slot = -1;
      Sequence& sequence = sequences[turn.slot];
      if (turn.starts) sequence = Sequence(fresh);
      int& length = lengths[turn.slot];
      length = turn.starts ? 0 : length - turn.num_taken_back;
      const int position = length + std::max(turn.draft_depth, 0);
      if (turn.draft_depth < 0) length += turn.num_rows - turn.num_rejected;

      Table rows = draw(turn.num_rows);
      if (turn.slot == broken_slot) std::ranges::fill(rows.values, std::nanf(""));
      sequence.keep(position);
      solved.positions.push_back(position);
      solved.input.append(rows);
      for (const auto [num_rows, slot] : turn.snapshots) {
        (sequences[slot] = sequence).step(rows.slice(0, num_rows));
        lengths[slot] = position + num_rows;
      }
      solved.output.append(sequence.step(rows));

      num_logit_rows += turn.num_drafts + 1;
      limits_.max_length = std::max(limits_.max_length, position + turn.num_rows);
      limits_.has_mtp_layer |= turn.draft_depth >= 0;
    }
    limits_.max_rows = std::max(limits_.max_rows, solved.input.rows);
    limits_.max_logit_rows = std::max(limits_.max_logit_rows, num_logit_rows);
  }
  limits_.has_vision = script_.has_pictures;
  limits_.num_slots = sequences.rbegin()->first + 1;
  limits_.max_logit_rows = std::max(limits_.max_logit_rows, limits_.num_slots);
}

void MixerCase::play(Rig& rig, const Buffer& in, const Buffer& out,
                     const std::function<void(const PlayedStep&)>& body) const {
  Planner planner(limits_.num_slots, num_pages(), limits_.max_length, rig.backend().traits().has_own_memory);
  for (int i = 0; i < std::ssize(solved_); ++i) {
    const auto& [positions, input, output] = solved_[i];
    const Step turns = sequences_of(script_.steps[i]);
    StepPlan plan = planner.plan(script_.steps[i]);
    const Table logits = fill_tokens(turns, positions, rig.logits().width, plan);
    const int hidden_size = rig.residual().width;
    if (script_.has_pictures) add_pictures(positions, hidden_size, plan);
    rig.begin(plan);
    if (script_.has_pictures &&
        rig.read(rig.residual(), input.rows).values != embedded(plan, hidden_size).values) {
      throw Error("{} has the wrong embeddings", describe(i, turns, positions));
    }
    rig.write(input, in);
    rig.poison(input.rows, out);
    body({describe(i, turns, positions), input, output, plan.draft_depth >= 0});
    if (logits.rows > 0) rig.write(logits, rig.logits());
    rig.finish();
  }
}

}  // namespace qwick::checks
