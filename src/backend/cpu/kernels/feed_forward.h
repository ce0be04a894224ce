#pragma once

#include <vector>

#include "backend/cpu/kernels/product.h"
#include "backend/cpu/resources.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// The dense network and the mixture of experts, with the scratch that they need.
class FeedForward {
 public:
  FeedForward(const ModelConfig& config, int max_rows, ThreadPool& pool);
  static size_t scratch_bytes(const ModelConfig& config, int max_rows);

  // Each row's output is multiplied by its weight, unless `row_weights` is null.
  void run_dense(int num_rows, const float* gains, const FeedForwardWeights& weights,
                 const float* row_weights, const FloatRows& residual);
  void run_experts(int num_rows, const float* gains, const FloatRows& scores,
                   const FeedForwardWeights& routed, const FeedForwardWeights& shared,
                   const FloatRows& residual);

 private:
  struct Choice {
    int expert = 0;
    float weight = 0;
  };
  // The choices that name one expert, as a range of the sorted ones.
  struct Group {
    int expert = 0;  // among those that this rank holds
    int first = 0;
    int count = 0;
  };

  void choose_experts(int row, const float* scores);
  void sort_choices(int num_rows);
  void add_routed(const Operand& in, const FeedForwardWeights& weights, const FloatRows& residual);

  FeedForwardShape shape_;
  int hidden_size_;
  float epsilon_;
  ThreadPool& pool_;
  OperandBuffer dense_input_;
  OperandBuffer routed_input_;
  OperandBuffer inner_;

  std::vector<Choice> choices_;        // [rows, num_chosen]
  std::vector<float> shared_weights_;  // [rows]
  std::vector<Group> groups_;
  std::vector<int> sorted_rows_;  // the choices again, by expert
  std::vector<float> sorted_weights_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
