#pragma once

#include <filesystem>
#include <memory>

#include "checkpoint/checkpoint.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

// The tensors of a folder's safetensors files. Each can be taken once.
class FileSource final : public TensorSource {
 public:
  // Adds the files that it maps to `files`, which must outlive the matrices.
  FileSource(std::filesystem::path folder, std::vector<std::unique_ptr<MappedFile>>& files);

  bool holds(const std::string& name, bool /*preferred*/) const override { return untaken_.contains(name); }
  StoredRows matrix(const std::string& name, const Shape& shape, MatrixRole role) override;
  std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) override;
  float scale(const std::string& name) override;

  const TensorTotals& taken() const { return taken_; }
  const TensorTable& untaken() const { return untaken_; }

 private:
  StoredRows take(const std::string& name, const Shape& shape);
  StoredRows take_floats(const std::string& name, const Shape& shape);

  std::filesystem::path folder_;
  TensorTable untaken_;
  TensorTotals taken_;
};

}  // namespace qwick
