#pragma once

#include "checkpoint/dummy_formats.h"

namespace qwick {

// Makes up any tensor: matrices N(0, 0.02), embeddings N(0, 1) and unit norms. The same calls give the same
// weights.
class DummySource final : public TensorSource {
 public:
  explicit DummySource(const DummyFormats& formats) : formats_(formats) {}

  bool holds(const std::string& /*name*/, bool preferred) const override { return preferred; }
  StoredRows matrix(const std::string& name, const Shape& shape, MatrixRole role) override;
  std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) override;
  float scale(const std::string& /*name*/) override { return 1; }

 private:
  RandomWeights next_weights(float deviation) { return {random_bits(0, num_seeds_++), deviation}; }

  DummyFormats formats_;
  uint64_t num_seeds_ = 0;
};

}  // namespace qwick
