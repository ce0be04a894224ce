#include "cli/bench_limits.h"

#include <algorithm>
#include <cmath>

namespace qwick {

MachineLimits::MachineLimits(ModelConfig config, const ModelTensors& tensors, const DeviceRates& rates)
    : config_(std::move(config)), rates_(rates) {
  add(tensors.head_or_embedding(), head_);
  const auto add_mixer = [&](const auto& mixer) {
    add(mixer.input, layers_);
    add(mixer.output, layers_);
  };
  for (const LayerTensors& layer : tensors.layers) {
    std::visit(add_mixer, layer.mixer);
    if (std::holds_alternative<AttentionTensors>(layer.mixer)) {
      ++num_attention_layers_;
    } else {
      num_state_values_ += config_.delta.output_width() * kDeltaHeadSize;
    }
    if (const auto* experts = std::get_if<ExpertTensors>(&layer.feed_forward)) {
      add(experts->router, layers_);
      add(experts->shared, layers_);
      add(experts->routed, routed_);
    } else {
      add(std::get<FeedForwardTensors>(layer.feed_forward), layers_);
    }
  }
}

void MachineLimits::add(const StoredMatrix& matrix, Cost& cost) const {
  for (const StoredRows& part : matrix.parts) {
    const double rate = rates_.operations_per_second(part.format);
    cost.bytes += static_cast<double>(part.bytes());
    cost.row_seconds += 2.0 * part.rows * part.columns / rate;
  }
}

void MachineLimits::add(const FeedForwardTensors& tensors, Cost& cost) const {
  for (const StoredMatrix* matrix : {&tensors.gate, &tensors.up, &tensors.down}) add(*matrix, cost);
}

double MachineLimits::experts_reached(int num_tokens) const {
  const double num_experts = config_.feed_forward.num_experts;
  if (num_experts == 0) return 0;
  return num_experts * (1 - std::pow(1 - config_.feed_forward.num_chosen / num_experts, num_tokens));
}

double MachineLimits::decode_seconds(int num_sequences, double context_tokens) const {
  const double token_bytes = num_attention_layers_ *
                             static_cast<double>(kv_page_bytes(config_.attention, KvFormat::kBf16)) /
                             kPageTokens;
  const double sequence_bytes = context_tokens * token_bytes + num_state_values_ * sizeof(float);
  return step_seconds(num_sequences, num_sequences, num_sequences * context_tokens,
                      num_sequences * sequence_bytes);
}

double MachineLimits::prefill_seconds(int num_tokens) const {
  return step_seconds(num_tokens, 1, 0.5 * num_tokens * num_tokens, 0);
}

double MachineLimits::step_seconds(int num_rows, int num_sequences, double num_pairs,
                                   double cache_bytes) const {
  const double num_experts = std::max(config_.feed_forward.num_experts, 1);
  const double bytes =
      layers_.bytes + head_.bytes + routed_.bytes * experts_reached(num_rows) / num_experts + cache_bytes;
  // Attention takes two products for each pair. The delta rule takes three with the state: by the key, the
  // update, and by the query.
  const double mixer_operations = 4 * num_pairs * num_attention_layers_ * config_.attention.output_width() +
                                  6 * num_state_values_ * num_rows;
  const double compute_seconds =
      num_rows * (layers_.row_seconds + routed_.row_seconds * experts_reached(1) / num_experts) +
      num_sequences * head_.row_seconds + mixer_operations / rates_.bf16_operations_per_second;
  return std::max(bytes / rates_.read_bytes_per_second, compute_seconds);
}

}  // namespace qwick
