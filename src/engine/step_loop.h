#pragma once

#include "engine/scheduler.h"
#include "model/decoder.h"

namespace qwick {

// Returns whether the step was the last of its round.
inline bool finish_oldest_step(Scheduler& scheduler, Backend& backend) {
  return scheduler.finish_step(backend.collect_step());
}

// Begins as many rounds as the back end takes at once, so that the host plans while the device works, and
// then finishes the oldest. The scheduler must not be idle.
inline void run_round(Scheduler& scheduler, Decoder& decoder, Backend& backend, int max_rounds_in_flight) {
  bool has_finished_one = false;
  while (!has_finished_one && scheduler.num_rounds_in_flight() < max_rounds_in_flight) {
    const std::span<const StepPlan> steps = scheduler.plan_round();
    if (steps.empty()) break;
    for (const StepPlan& step : steps) {
      decoder.forward(step);
      if (step.draft_depth >= 0 || !scheduler.may_mask()) {
        backend.end_step(decoder.logits());
        continue;
      }
      // The device has the forward pass to do while the host waits for the last tokens and makes the masks.
      while (scheduler.has_steps_before_last()) has_finished_one |= finish_oldest_step(scheduler, backend);
      backend.end_step(decoder.logits(), scheduler.make_masks(step));
    }
  }
  while (!has_finished_one) has_finished_one = finish_oldest_step(scheduler, backend);
}

}  // namespace qwick
