#pragma once

// Series of steps for the operations that carry a sequence from one step to the next.

#include <string>
#include <vector>

#include "tests/backend/planner.h"

namespace qwick::checks {

struct Script {
  std::string name;
  std::vector<Step> steps;
  int broken_slot = -1;       // its first sequence is all NaN
  bool has_pictures = false;  // where reference.h puts them
};

inline Script with_pictures(Script script) {
  script.name += " with pictures";
  script.has_pictures = true;
  return script;
}

// One sequence: prompts that end on each side of a chunk and a page, each followed by a decoded token.
Script prompts();
// Every kind of turn after every other: long chunks over a ring that holds tokens, short rows that wrap it,
// chunks shorter than the convolution, and a slot that starts again.
Script mixed();
// A sequence that has gone NaN harms neither its neighbours nor those that get its slot and pages.
Script broken();
// Enough short turns to go round both rings several times.
Script decoding(int num_slots, int num_steps, int max_turn_rows);
// The same few rows before and after the context grows, so that one recording serves both.
Script long_context(int length, int chunk_rows);

// The device rejects drafts from each position on. Neighbouring slots start a token apart, just before the
// end of a page, so that rejections fall on every side of its edge and of the rings' ends.
Script rejections(int num_slots, int num_steps);
// The host takes tokens back, as far as it may, and goes on with short and long turns.
Script taking_back();
// Snapshots near the ends of a turn and of its chunks, of fresh and of continued sequences. Each is resumed.
Script snapshots();
// As many as a step may have, in one long turn.
Script many_snapshots(int num_rows);
// Copies of slots whose rings hold tokens, on the device and through the host, while the originals go on.
Script copies();
// Rounds of draft steps, each followed by the step that checks them. Two sequences are a few tokens long, one
// crosses a page's edge, and one has this context.
Script drafting(int length, int num_rounds);

}  // namespace qwick::checks
