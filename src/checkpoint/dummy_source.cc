#include "checkpoint/dummy_source.h"

#include <cmath>

namespace qwick {

StoredRows DummySource::matrix(const std::string& name, const Shape& shape, MatrixRole role) {
  StoredRows rows = shaped_rows(shape, formats_.of(name, shape, role));
  rows.random = next_weights(role == MatrixRole::kEmbedding ? 1.F : 0.02F);
  return rows;
}

std::vector<float> DummySource::vector(const std::string& /*name*/, const Shape& shape, VectorRole role) {
  StoredRows rows = shaped_rows(shape, WeightFormat::kBf16);
  if (role == VectorRole::kConvolution || role == VectorRole::kTable) {
    rows.random = next_weights(role == VectorRole::kTable ? 0.02F : 0.5F);
    return rows.decode();
  }
  std::vector<float> values(rows.columns, role == VectorRole::kGain ? 1.F : 0.F);
  if (role == VectorRole::kLogDecay) {
    // With no bias, the heads then keep from about 0.5 to 0.9999 of their state at each token.
    for (int head = 0; head < rows.columns; ++head) values[head] = std::log(1e-4F) * head / rows.columns;
  }
  return values;
}

}  // namespace qwick
