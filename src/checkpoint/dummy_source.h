#pragma once

#include "checkpoint/config_file.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

// Makes up any tensor: matrices N(0, 0.02), embeddings N(0, 1) and unit norms. The same calls give the same
// weights.
class DummySource final : public TensorSource {
 public:
  explicit DummySource(const TensorLayout& layout) : layout_(layout) {}

  bool holds(const std::string& /*name*/, bool preferred) const override { return preferred; }
  StoredRows matrix(const std::string& name, const Shape& shape, MatrixRole role) override;
  std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) override;
  float scale(const std::string& /*name*/) override { return 1; }

 private:
  bool is_exempt_from_fp8(const std::string& name) const;
  RandomWeights next_weights(float deviation) { return {random_bits(0, num_seeds_++), deviation}; }

  const TensorLayout& layout_;
  uint64_t num_seeds_ = 0;
};

}  // namespace qwick
