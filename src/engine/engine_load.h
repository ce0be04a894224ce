#pragma once

#include <cstdint>

namespace qwick {

// What an engine is doing, and what it has done since it started.
struct EngineLoad {
  int num_running = 0;  // sequences
  int num_waiting = 0;
  int num_leased_pages = 0;  // of the KV cache, which running sequences hold

  int64_t num_preemptions = 0;
  int64_t num_not_finite = 0;  // sequences whose logits held a NaN or an infinity
  int64_t num_guesses = 0;     // runs of drafts that were checked
  int64_t num_drafts = 0;
  int64_t num_accepted_drafts = 0;

  // An engine that has work and finishes no turn is stuck. Waiting for a grammar to be compiled, or for a
  // picture to be decoded, is no work of its own.
  bool has_work = false;
  int64_t num_turns = 0;
};

}  // namespace qwick
