#pragma once

// Steps on their way to the card, and their results on the way back. Both go through pinned memory that
// kernels reach directly, which is quicker than a copy for so few bytes.

#include <array>

#include "backend/cuda/attention_plan.h"
#include "backend/cuda/sampler.h"

namespace qwick::cuda {

class StepQueue {
 public:
  static constexpr int kDepth = 2;  // steps in flight, each with its draft steps

  // Takes its device memory from `arena`, which must be zeroed.
  StepQueue(const Gpu& gpu, const ModelConfig& config, const StepLimits& limits, Arena& arena);

  void begin(const StepPlan& plan);
  // With no logits it draws nothing.
  void end(Rows<float> logits, const TokenMasks& masks);
  std::vector<TokenResult> collect();

  const DeviceStep& device() const { return sampler_.step; }
  const StepShape& shape() const { return shape_; }
  const AttentionPartials& attention_partials() const { return partials_; }

  // A shape that covers any step of short sequences with up to so many rows.
  StepShape covering_shape(int num_rows) const;

 private:
  struct GrowingBytes {
    PinnedBytes memory;
    size_t capacity = 0;

    std::byte* reserve(size_t bytes);
  };
  struct InFlight {
    GrowingBytes plan;
    GrowingBytes masks;
    Event done;
    std::span<TokenResult> results;
  };

  void make_lists(const StepPlan& plan);
  void send_embeddings(std::span<const Bf16> embeddings);
  PinnedPlan lay_out(const StepPlan& plan, Arena& arena, InFlight& step, bool writes);

  const Gpu& gpu_;
  StepLimits limits_;
  AttentionPlanner attention_;
  AttentionPartials partials_;
  Sampler sampler_;
  std::array<InFlight, kDepth*(kMaxDrafts + 1)> in_flight_;
  // Embeddings are too large for each step to have room of its own. They leave here as their step starts.
  GrowingBytes embeddings_;
  Event embeddings_sent_;
  uint64_t num_ended_ = 0;
  uint64_t num_collected_ = 0;

  // Of the current step.
  StepShape shape_;
  std::vector<PlannedRow> rows_;
  std::vector<PictureRow> picture_rows_;
  std::vector<ScanChunk> chunks_;
  const TokenId* history_tokens_ = nullptr;
  bool wants_logprobs_ = false;
  bool has_biases_ = false;
  bool has_drafts_ = false;
};

}  // namespace qwick::cuda
