#pragma once

#include "backend/cpu/kernels/formats.h"
#include "backend/cpu/resources.h"
#include "backend/vision_backend.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// The queries, keys and values of all patches of an encoding, and attention among them.
class VisionAttention {
 public:
  VisionAttention(const VisionShape& shape, int max_patches, ThreadPool& pool);
  static size_t bytes(const VisionShape& shape, int max_patches);

  void begin(const PatchGrid& grid);
  // `projected` has a row of [queries | keys | values] for each patch of the range.
  void rotate_and_keep(PatchRange range, const FloatRows& projected);
  // `out` gets a row for each patch of the range.
  void run(PatchRange range, const FloatRows& out);

 private:
  enum Part { kQueries, kKeys, kValues };

  float* words(Part part, int head) const { return words_.data() + (head * 3 + part) * part_words_; }
  void keep_rotated(int patch, const float* projected) const;
  void keep_values(int patch, const float* projected, size_t stride) const;
  void attend(int head, PatchRange queries, float* out, size_t stride) const;

  VisionShape shape_;
  ThreadPool& pool_;
  PatchGrid grid_;
  size_t part_words_;
  Buffer<float> words_;           // [head, part, part_words_]
  std::vector<float> rotations_;  // [row or column, cosine and sine, head_size / 4]
  std::vector<PatchRange> tasks_;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
