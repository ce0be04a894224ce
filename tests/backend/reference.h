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
// weights. Where they meet integer weights, any may be rounded to int8 in runs of 32 columns.
struct Operand {
  Estimate rows;
  int first_fp8_row = 0;
  // The CPU raises a run's step to a power of two if any of the weights have blocks of 256.
  bool may_have_power_steps = false;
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
                     int first_key, bool has_pictures);

  // Deep inside a long chunk only some rows are computed. The others get an infinite variance.
  Estimate step(const Table& projected);

 private:
  void prepare_head(float* head, std::span<const float> gain, int position) const;
  void attend(const float* projected, int position, int head, float* exact, float* variance) const;

  const ModelConfig& config_;
  const AttentionTensors& weights_;
  bool is_fp8_;
  int first_key_;
  bool has_pictures_;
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

// Their pictures, if they have any: from position 4 on, one of 5 x 6 tokens in every 50.
constexpr int index_in_picture(int position) { return (position + 46) % 50; }
constexpr bool is_in_picture(int position) { return index_in_picture(position) < 30; }

constexpr RopeShift shift_at(int position) {
  const int before = -24 * ((position + 16) / 50);
  const int index = index_in_picture(position);
  if (!is_in_picture(position)) return {{before, before, before}};
  // Far more than a token down or across, so that the slow pairs show their axis too.
  constexpr int kStretch = 40'000;
  return {{before - index, before - index + index / 6 * kStretch, before - index + index % 6 * kStretch}};
}

// Values that BF16 holds exactly.
constexpr float picture_embedding(int position, int column) {
  return static_cast<float>(random_bits(position, column) % 255) / 64 - 2;
}

struct PairingTensors {
  Table embedding;
  std::vector<float> embedding_norm;
  std::vector<float> final_norm;
  std::vector<float> hidden_norm;
};

// One sequence's inputs to the MTP layer.
class PairingReference {
 public:
  PairingReference(const ModelConfig& config, const PairingTensors& weights, bool has_pictures)
      : config_(config), weights_(weights), has_pictures_(has_pictures), previous_(config.hidden_size) {}

  Estimate step(const Table& residual);

 private:
  const ModelConfig& config_;
  const PairingTensors& weights_;
  bool has_pictures_;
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
