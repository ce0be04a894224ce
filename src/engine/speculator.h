#pragma once

// Chooses how many drafts each sequence brings to a round, and from where, for the most tokens a second.

#include <array>

#include "backend/step_plan.h"
#include "engine/copy_index.h"

namespace qwick {

enum class DraftMethod {
  kOff,
  kAuto,  // either of the others, at whatever depth pays
  kMtp,
  kCopy,  // from a match in the context
};

struct Speculation {
  DraftMethod method = DraftMethod::kAuto;
  int num_drafts = 3;  // for kMtp and kCopy
};

// How often guesses have been right of late.
class Acceptance {
 public:
  void add(int num_right, int num_tried) {
    num_right_ += num_right;
    num_tried_ += num_tried;
  }
  void fade(double factor) {
    num_right_ *= factor;
    num_tried_ *= factor;
  }
  // `prior` counts as `weight` guesses.
  double chance(double prior, double weight) const {
    return (num_right_ + weight * prior) / (num_tried_ + weight);
  }

 private:
  double num_right_ = 0;
  double num_tried_ = 0;
};

// Of a draft, given that those before it were right.
struct Acceptances {
  Acceptance mtp;
  std::array<Acceptance, 4> copies;  // from ever longer matches
};

// What is known of one sequence's drafts.
struct DraftHistory {
  Acceptances acceptances;
  CopyIndex index;
};

struct Drafts {
  int count = 0;
  bool are_copied = false;

  int num_mtp_steps() const { return are_copied ? 0 : count; }
};

// A sequence that decodes in the round being planned.
struct DraftCandidate {
  const DraftHistory* history = nullptr;
  int most_drafts = 0;
  Drafts drafts;
};

struct RoundShape {
  int num_replies = 0;
  int num_drafts = 0;
  int num_mtp_steps = 0;
  bool has_prompts = false;
};

class Speculator {
 public:
  Speculator(const Speculation& speculation, bool has_mtp_layer);

  // Sets each candidate's drafts. Copies need the last tokens, so unless the host `knows_tokens` this returns
  // false where they are worth waiting for.
  bool choose(std::span<DraftCandidate> candidates, bool knows_tokens, bool has_prompts);

  // Takes a sequence's tokens whenever it has new ones.
  void record_tokens(DraftHistory& history, std::span<const TokenId> context);
  void record_mtp_drafts(DraftHistory& history, int num_drafts, int num_accepted);
  void record_round(const RoundShape& shape, int num_accepted, double seconds);

 private:
  // As shares of a round with no drafts, under one load.
  struct Costs {
    double mtp_step = 0;
    double draft_rows = 0;  // one for each reply
    int num_samples = 0;

    double of(const RoundShape& shape) const {
      return mtp_step * shape.num_mtp_steps + draft_rows * shape.num_drafts / shape.num_replies;
    }
  };
  // The chance that each of a candidate's drafts stays.
  struct Chances {
    std::array<double, kMaxDrafts> mtp{};
    std::array<double, kMaxDrafts> copies{};
  };

  Costs& costs_at(int num_replies);
  Chances chances_of(const DraftCandidate& candidate) const;
  bool choose_by_rate(std::span<DraftCandidate> candidates, bool knows_tokens);
  double find_best(int num_replies, bool may_copy, std::vector<Drafts>& best);
  void record_time(const RoundShape& shape, double seconds);

  Speculation speculation_;
  bool has_mtp_layer_;
  Acceptances acceptances_;   // of all sequences
  std::vector<Costs> costs_;  // by the number of replies, in powers of two
  std::vector<Chances> chances_;

  // Of the rounds planned.
  int rounds_since_plain_ = 0;
  int rounds_since_mtp_ = 0;
  double probe_patience_;

  // The last round with no drafts, which the next few are timed against.
  double plain_seconds_ = 0;
  int plain_replies_ = 0;
  int num_comparisons_left_ = 0;
};

}  // namespace qwick
