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
  while (scheduler.num_rounds_in_flight() < max_rounds_in_flight) {
    const std::span<const StepPlan> steps = scheduler.plan_round();
    if (steps.empty()) break;
    for (const StepPlan& step : steps) {
      decoder.forward(step);
      backend.end_step(decoder.logits());
    }
  }
  while (!finish_oldest_step(scheduler, backend)) {
  }
}

}  // namespace qwick
