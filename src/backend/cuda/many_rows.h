#pragma once

// The decoder's products for steps of many rows: operands are made once, then tiled products use them.

#include "backend/cuda/routing.h"

namespace qwick::cuda {

class ManyRows {
 public:
  // Takes its scratch from `arena`, which must be zeroed.
  ManyRows(const Gpu& gpu, const ModelConfig& config, const StepLimits& limits, Arena& arena);

  void project(const NormedRows& in, const CudaMatrix& weights, const Destination& out) const;
  void project(Rows<Bf16> in, int num_rows, const CudaMatrix& weights, const Destination& out) const;

  // These add to `in.residual`.
  void feed_forward(const NormedRows& in, const FeedForwardSegments& weights) const;
  void mix_experts(const DeviceStep& step, const NormedRows& in, Rows<float> scores,
                   const FeedForwardSegments& routed, const FeedForwardSegments& shared) const;

  // Room for each row's values between a feed-forward network's two products.
  Bf16* hidden_scratch() const { return reinterpret_cast<Bf16*>(hidden_.bytes.values); }

 private:
  // Gives memory to the operand that these weights need.
  void want(const Weights& weights, Operands& operands) const;
  void multiply_segments(const Operands& in, int num_rows, const CudaMatrix& weights,
                         const Destination& out) const;
  // The two products of a feed-forward network, with no rows yet.
  std::array<TiledProduct, 2> feed_forward_products(const Operands& in,
                                                    const FeedForwardSegments& weights) const;

  const Gpu& gpu_;
  FeedForwardShape shape_;
  int hidden_size_;
  Operands inputs_;
  Operand hidden_;
  Rows<Bf16> expert_results_;
  Routing routing_;
};

}  // namespace qwick::cuda
