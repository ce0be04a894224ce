#pragma once

// A round is one step of the main model, after the draft steps that guess its drafts.

#include "backend/backend.h"
#include "engine/pacer.h"
#include "engine/sequence.h"

namespace qwick {

// What the host remembers of a round in flight.
struct Round {
  struct Member {
    Sequence* sequence = nullptr;
    int num_rows = 0;
    int num_logit_rows = 0;
    Drafts drafts;
    bool is_only_checked = false;  // its logit row says whether the state is finite, and is not for the reply
    std::array<TokenId, kMaxDrafts> drafted{};  // by the draft steps that have finished
  };

  std::vector<Member> members;  // in the order of their rows; those with MTP drafts are in those steps too
  std::vector<Chunk> chunks;
  RoundShape shape;
  int num_finished_steps = 0;
  double start_seconds = 0;
};

// Writes the plans of a round.
class RoundWriter {
 public:
  RoundWriter(const StepLimits& limits, PrefixCache& cache) : limits_(limits), cache_(cache) {}

  void begin(int num_mtp_steps);
  // Plans the rows and drafts that the sequence's seat was granted, or fewer, and moves the seat past them.
  void add(Sequence& sequence, Round& round);
  // The draft steps, and then the main one. They last until the next round begins.
  std::span<const StepPlan> end();

 private:
  void add_reply_rows(Sequence& sequence);
  bool add_prompt_rows(Sequence& sequence);
  void add_pictures(const Sequence& sequence);
  void add_snapshots(Seat& seat);
  void add_history(const Sequence& sequence);

  StepLimits limits_;
  PrefixCache& cache_;
  std::array<StepPlan, kMaxDrafts + 1> plans_;  // kept for their memory
  std::span<StepPlan> steps_;
  std::vector<std::pair<int32_t, int32_t>> slot_copies_;  // to be made after the round
};

}  // namespace qwick
