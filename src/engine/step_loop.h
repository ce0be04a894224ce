#pragma once

#include "engine/scheduler.h"
#include "model/decoder.h"

namespace qwick {

// Begins as many steps as the back end takes at once, so that the host plans while the device works, and then
// finishes the oldest. The scheduler must not be idle.
inline void run_step(Scheduler& scheduler, Decoder& decoder, Backend& backend, int max_steps_in_flight) {
  while (scheduler.num_steps_in_flight() < max_steps_in_flight) {
    const StepPlan* plan = scheduler.plan_step();
    if (plan == nullptr) break;
    decoder.forward(*plan);
    backend.end_step(decoder.logits());
  }
  scheduler.finish_step(backend.collect_step());
}

}  // namespace qwick
