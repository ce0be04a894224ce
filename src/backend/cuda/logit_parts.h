#pragma once

#include "backend/cuda/gpu.h"
#include "checkpoint/model_config.h"

namespace qwick::cuda {

// Puts the ranks' shares of the logits side by side. `parts` is [rank, num_rows, its stride].
void join_logit_parts(const Gpu& gpu, Rows<float> parts, int num_ranks, int num_rows, int vocab_size,
                      Rows<float> logits);

}  // namespace qwick::cuda
