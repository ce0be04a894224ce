#include "checkpoint/dummy_source.h"

#include <cmath>

namespace qwick {

bool DummySource::is_exempt_from_fp8(const std::string& name) const {
  // Whole components only: the router "mlp.gate" is no parent of "mlp.gate_proj".
  for (size_t end = name.find('.'); end != std::string::npos; end = name.find('.', end + 1)) {
    if (layout_.unquantised_modules.contains(name.substr(0, end))) return true;
  }
  return false;
}

StoredRows DummySource::matrix(const std::string& name, const Shape& shape, MatrixRole role) {
  const bool is_fp8 = layout_.is_fp8 && role == MatrixRole::kProjection && !is_exempt_from_fp8(name);
  if (is_fp8) fp8_scale_shape(name, shape);  // refuses what a file could not hold
  StoredRows rows = shaped_rows(shape, is_fp8 ? WeightFormat::kFp8Block : layout_.format);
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
