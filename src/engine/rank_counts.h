#pragma once

// Refuses a --tensor-parallel-size that cannot work, with an Error that names those that can.

#include "backend/backend.h"
#include "checkpoint/model_tensors.h"

namespace qwick {

// Before the model is known.
void check_cards(int num_ranks, int num_cards);

// `backend` has the memory that each rank would have.
void check_rank_count(const Backend& backend, const ModelConfig& config, const ModelTensors& tensors,
                      bool keeps_experts_whole, int num_ranks, int num_cards);

}  // namespace qwick
