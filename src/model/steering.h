#pragma once

// How rank 0's decoder makes the others take the same steps: one message a step.

#include "backend/ranks.h"
#include "checkpoint/model_tensors.h"

namespace qwick {

// Rank 0's side.
class Steering {
 public:
  // Has the others load their decoders.
  Steering(Ranks& ranks, const StepLimits& limits, int num_pages);
  // Lets them go.
  ~Steering();
  Steering(const Steering&) = delete;
  Steering& operator=(const Steering&) = delete;

  void send(const StepPlan& plan);

 private:
  Ranks& ranks_;
  std::vector<std::byte> message_;
};

// Waits for rank 0's next plan, less what only sampling needs. Returns false if there will be no more.
bool receive_plan(Ranks& ranks, StepPlan& plan);

// All that another rank does, until rank 0's decoder is gone. `backend` has joined the ranks.
void follow(Backend& backend, const ModelConfig& config, const ModelTensors& tensors);

}  // namespace qwick
