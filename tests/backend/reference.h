#pragma once

// A plain version of each Backend operation. They share no arithmetic with the back ends, and know nothing of
// pages, rings or chunks. Each also says how far the working precision may take a result from the exact one:
// every activation that a kernel could store or feed to a tensor core may be rounded to BF16.

#include <vector>

#include "backend/backend.h"
#include "checkpoint/model_config.h"
#include "checkpoint/model_tensors.h"
#include "tests/backend/table.h"

namespace qwick::checks {

// Rows that enter a product. Those from `first_fp8_row` on may be rounded to E4M3 where they meet FP8
// weights.
struct Operand {
  Estimate rows;
  int first_fp8_row = 0;
};

Operand normed(Operand residual, std::span<const float> gain, float epsilon);
Estimate product(const Operand& in, const StoredMatrix& weights, Loop loop = parallel_for);
Estimate feed_forward(const Operand& in, const FeedForwardTensors& weights, Loop loop = parallel_for);
Estimate mix_experts(const Operand& in, const Table& scores, const ExpertTensors& weights,
                     const FeedForwardShape& shape);
// In FP32. `addend` has as many rows as `sum`, or one for all.
Estimate added(Estimate sum, const Table& addend);

// One sequence's attention.
class AttentionReference {
 public:
  AttentionReference(const ModelConfig& config, const AttentionTensors& weights, KvFormat format,
                     int first_key);

  // Deep inside a long chunk only some rows are computed. The others get an infinite variance.
  Estimate step(const Table& projected);

 private:
  void prepare_head(float* head, std::span<const float> gain, int position) const;
  void attend(const float* projected, int position, int head, float* exact, float* variance) const;

  const ModelConfig& config_;
  const AttentionTensors& weights_;
  bool is_fp8_;
  int first_key_;
  Table keys_;
  Table values_;
};

// One sequence's convolution, gated delta rule and gated norm.
class DeltaReference {
 public:
  DeltaReference(const ModelConfig& config, const DeltaTensors& weights);

  Estimate step(const Table& projected);

 private:
  Table convolve(const Table& projected);

  const ModelConfig& config_;
  const DeltaTensors& weights_;
  Table earlier_inputs_;               // [kConvTaps - 1, input_width]
  std::vector<Table> states_;          // for each value head: [value, key]
  std::vector<Table> rounded_states_;  // the same, as a chunked scan with BF16 operands leaves it
};

// The tokens of the scripted sequences.
constexpr TokenId token_at(int position) { return (37 * position + 11) % 1000; }

struct PairingTensors {
  Table embedding;
  std::vector<float> embedding_norm;
  std::vector<float> final_norm;
  std::vector<float> hidden_norm;
};

// One sequence's inputs to the MTP layer.
class PairingReference {
 public:
  PairingReference(const ModelConfig& config, const PairingTensors& weights)
      : config_(config), weights_(weights), previous_(config.hidden_size) {}

  Estimate step(const Table& residual);

 private:
  const ModelConfig& config_;
  const PairingTensors& weights_;
  std::vector<float> previous_;
  int length_ = 0;
};

// What a sequence's penalties look at.
struct History {
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
};

// The tokens that a back end may draw: the right one first, then any that lose to it only by a near-tie.
// An empty mask allows every token.
std::vector<TokenId> allowed_draws(std::span<const float> logits, const Sampling& sampling,
                                   std::span<const LogitBias> biases, const std::vector<bool>& mask,
                                   const History& history, int position);

std::vector<double> log_softmax(std::span<const float> logits);

}  // namespace qwick::checks
