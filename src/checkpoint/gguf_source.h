#pragma once

#include <deque>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_file.h"

namespace qwick {

// The tensors of a GGUF file and of its further shards, by the names that safetensors give them. Each can be
// taken once.
class GgufSource final : public TensorSource {
 public:
  // The MTP layer is the block after `num_layers` others. `storage` must outlive the matrices.
  GgufSource(GgufFile first, int num_layers, CheckpointStorage& storage);

  bool holds(const std::string& name, bool preferred) const override;
  StoredRows matrix(const std::string& name, const Shape& shape, MatrixRole role) override;
  std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) override;
  float scale(const std::string& name) override { return vector(name, {1}, VectorRole::kGain).front(); }

  const TensorTotals& taken() const { return taken_; }
  // What is left of the blocks after the main layers. Throws Error if any other tensor is left.
  TensorTotals account_for_rest() const;

 private:
  struct Entry {
    const GgufTensor* tensor;
    const MappedFile* file;
  };

  void add_further_shards();
  std::string gguf_name(const std::string& name) const;
  StoredRows take(const std::string& own_name, const Shape& shape);
  std::vector<float> take_finite(const std::string& own_name, const Shape& shape);
  const std::string& file_name() const { return shards_.front().name(); }

  std::deque<GgufFile> shards_;
  int num_layers_;
  std::map<std::string_view, Entry> untaken_;
  TensorTotals taken_;
};

}  // namespace qwick
