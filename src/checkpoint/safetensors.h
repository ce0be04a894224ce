#pragma once

// The safetensors file format: a length of 8 bytes, a JSON header of that length, then the tensors' bytes.

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>

#include "base/mapped_file.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

struct Dtype {
  std::string_view name;
  size_t bytes;
  std::optional<WeightFormat> format;  // absent for those that we cannot compute with
};

struct FileTensor {
  const Dtype* dtype = nullptr;
  Shape shape;
  std::span<const std::byte> bytes;
  const MappedFile* file = nullptr;

  bool is_all_zero() const;
};

using TensorTable = std::unordered_map<std::string, FileTensor>;

// Adds the tensors of `file`, having checked that they fill it exactly. `path` is for messages.
void read_safetensors(const MappedFile& file, const std::filesystem::path& path, TensorTable& table);

// The files that a model.safetensors.index.json names. All are plain names within its folder.
std::set<std::string> read_shard_names(const std::filesystem::path& index_path);

}  // namespace qwick
