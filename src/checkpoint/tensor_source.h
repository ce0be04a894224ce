#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "quant/stored_matrix.h"

namespace qwick {

using Shape = std::vector<int64_t>;

enum class MatrixRole {
  kEmbedding,   // never FP8
  kProjection,  // what the official FP8 recipe quantises
  kSensitive,   // what it leaves: the head, routers, and the delta rule's gates
};

enum class VectorRole { kGain, kGainLessOne, kBias, kConvolution, kLogDecay, kTable };

// Tensors by their names in a safetensors checkpoint. Asking for one that is missing, or that has another
// shape, throws Error.
class TensorSource {
 public:
  virtual ~TensorSource() = default;

  // Picks between the ways in which checkpoints store one thing. `preferred` is the answer of a source that
  // can supply either.
  virtual bool holds(const std::string& name, bool preferred) const = 0;

  // The last dimension gives the columns, and the others together the rows.
  virtual StoredRows matrix(const std::string& name, const Shape& shape, MatrixRole role) = 0;
  virtual std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) = 0;
  // One positive number, in a tensor of any rank.
  virtual float scale(const std::string& name) = 0;
};

// The rows and columns of a tensor, with no values yet.
StoredRows shaped_rows(const Shape& shape, WeightFormat format);

// The shape of an FP8 matrix's scales. Throws Error unless it consists of whole blocks.
Shape fp8_scale_shape(const std::string& name, const Shape& shape);

}  // namespace qwick
