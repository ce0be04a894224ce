#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "backend/cpu/kernels/product.h"
#include "backend/cpu/resources.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// The head is most of a draft's bytes. So a draft takes its logits from a copy in two bits a weight, and then
// only the likeliest from the true head.
class DraftHead : public PackedMatrix {
 public:
  // Nothing where a copy would save too little.
  static std::optional<StoredMatrix> coarse_view(const StoredMatrix& head);

  DraftHead(const StoredMatrix& coarse, const PackedMatrix& exact, Extensions extensions, ThreadPool& pool);

  const PackedMatrix& exact() const { return exact_; }
  // Replaces the panels of `logits` that hold any row's largest by the true head's product with `in`.
  void refine(const Operand& in, const FloatRows& logits, ThreadPool& pool) const;

 private:
  const PackedMatrix& exact_;
  int num_outputs_;
  // Scratch.
  mutable std::vector<std::pair<float, int>> peaks_;  // [threads, panels]: largest logit, and panel
  mutable std::vector<std::atomic<bool>> is_wanted_;  // [panels]
  mutable std::vector<int> wanted_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
