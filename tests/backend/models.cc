#include "tests/backend/models.h"

#include <cmath>

namespace qwick::checks {
namespace {

ModelConfig model(int hidden_size, const AttentionShape& attention, const DeltaShape& delta,
                  const FeedForwardShape& feed_forward) {
  ModelConfig config{.model_type = "test",
                     .hidden_size = hidden_size,
                     .vocab_size = 1003,
                     .max_positions = 262144,
                     .norm_epsilon = attention.has_gate ? 1e-6F : 1e-5F,
                     .layers = {MixerKind::kAttention},
                     .attention = attention,
                     .delta = delta,
                     .feed_forward = feed_forward};
  if (delta.num_value_heads > 0) config.layers.push_back(MixerKind::kDelta);
  for (int i = 0; i < attention.rotary_size; i += 2) {
    config.rope_frequencies.push_back(std::pow(1e6F, -static_cast<float>(i) / attention.rotary_size));
  }
  return config;
}

constexpr AttentionShape gated(int num_heads, int num_kv_heads) {
  return {num_heads, num_kv_heads, 256, 64, true};
}

}  // namespace

ModelConfig smollm2() { return model(576, {9, 3, 64, 64}, {}, {1536}); }
ModelConfig small_dense() { return model(384, {5, 1, 128, 128}, {}, {640}); }
ModelConfig small_hybrid(FeedForwardShape feed_forward) {
  return model(256, gated(2, 1), {1, 3}, feed_forward);
}
ModelConfig small_blocks(FeedForwardShape feed_forward) {
  return model(512, {2, 1, 128, 128}, {1, 3}, feed_forward);
}

ModelConfig qwen35_0_8b() { return model(1024, gated(8, 2), {16, 16}, {3584}); }
ModelConfig qwen35_27b() { return model(5120, gated(24, 4), {16, 48}, {17408}); }
ModelConfig qwen35_35b() { return model(2048, gated(16, 2), {16, 32}, {512, 256, 8}); }
ModelConfig coder_next() { return model(2048, gated(16, 2), {16, 32}, {512, 512, 10}); }

ModelConfig with_attention(const AttentionShape& shape) { return model(128, shape, {}, {128}); }
ModelConfig with_delta(const DeltaShape& shape) { return model(128, gated(2, 1), shape, {128}); }

}  // namespace qwick::checks
