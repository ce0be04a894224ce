#pragma once

// The least time in which a device could run a model: its bytes over the rate of reading, or its operations
// over the rate of computing, whichever is longer.

#include "backend/backend.h"
#include "checkpoint/model_tensors.h"

namespace qwick {

class MachineLimits {
 public:
  MachineLimits(ModelConfig config, const ModelTensors& tensors, const DeviceRates& rates);

  double decode_seconds(int num_sequences, double context_tokens) const;
  double prefill_seconds(int num_tokens) const;

  // How many of a layer's routed experts `num_tokens` tokens reach if routing is uniform; 0 for a dense
  // model.
  double experts_reached(int num_tokens) const;

 private:
  struct Cost {
    double bytes = 0;
    double row_seconds = 0;  // to multiply one row by it
  };

  void add(const StoredMatrix& matrix, Cost& cost) const;
  void add(const FeedForwardTensors& tensors, Cost& cost) const;
  // `num_pairs` counts each row with each key that it attends to.
  double step_seconds(int num_rows, int num_sequences, double num_pairs, double cache_bytes) const;

  ModelConfig config_;
  DeviceRates rates_;
  Cost layers_;  // all but the routed experts
  Cost routed_;
  Cost head_;
  double num_attention_layers_ = 0;
  double num_state_values_ = 0;  // of one sequence, in all layers
};

}  // namespace qwick
