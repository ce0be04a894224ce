#pragma once

// The shapes that the suite runs, listed once.

#include "checkpoint/model_config.h"

namespace qwick::checks {

// Small enough for any machine. Every width but SmolLM2's is a whole number of FP8 blocks.
ModelConfig smollm2();
ModelConfig small_dense();
ModelConfig small_hybrid(FeedForwardShape feed_forward = {.width = 128, .num_experts = 13, .num_chosen = 3});
// Every width is a whole number of blocks of any format.
ModelConfig small_blocks(FeedForwardShape feed_forward = {.width = 768});

// Real ones, but for the vocabulary.
ModelConfig qwen35_0_8b();
ModelConfig qwen35_27b();
ModelConfig qwen35_35b();
ModelConfig coder_next();

ModelConfig with_attention(const AttentionShape& shape);
ModelConfig with_delta(const DeltaShape& shape);

}  // namespace qwick::checks
