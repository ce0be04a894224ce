#pragma once

#include "engine/picture_encoder.h"
#include "engine/scheduler.h"
#include "model/decoder.h"

namespace qwick {

// Returns whether the step was the last of its round.
inline bool finish_oldest_step(Scheduler& scheduler, Backend& backend) {
  return scheduler.finish_step(backend.collect_step());
}

// Begins as many rounds as the back end takes at once, so that the host plans while the device works, and
// then finishes the oldest. Returns false if there was none.
inline bool run_round(Scheduler& scheduler, Decoder& decoder, Backend& backend, int max_rounds_in_flight) {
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
  while (!has_finished_one && scheduler.num_rounds_in_flight() > 0) {
    has_finished_one = finish_oldest_step(scheduler, backend);
  }
  return has_finished_one;
}

// A slice of encoding, if a picture needs one, and then a round. `encoder` may be null. Returns false if
// there is nothing to do until a request comes or a picture has been decoded.
inline bool run_turn(Scheduler& scheduler, Decoder& decoder, PictureEncoder* encoder, Backend& backend,
                     int max_rounds_in_flight) {
  if (encoder == nullptr || !encoder->finds_work(scheduler.pictures())) {
    return run_round(scheduler, decoder, backend, max_rounds_in_flight);
  }
  while (scheduler.num_rounds_in_flight() > 0) finish_oldest_step(scheduler, backend);
  encoder->work(scheduler.pictures(), scheduler.slice_seconds());
  run_round(scheduler, decoder, backend, 1);
  return true;
}

}  // namespace qwick
