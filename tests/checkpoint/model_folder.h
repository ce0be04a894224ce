#pragma once

// Writes small models, sound or damaged, into a temporary folder.

#include <filesystem>
#include <functional>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.h"

namespace qwick {

inline const std::filesystem::path kPublishedModels = "tests/data/models";

struct TestTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::string seed;  // of its values; empty for its name

  size_t bytes() const;
};

using TestTensors = std::map<std::string, TestTensor>;

// Value `index` of a tensor: one of 1/4 to 2 in quarters, which every format holds exactly.
float test_value(const std::string& seed, size_t index);

// The header of a safetensors file, with its length in front.
std::string safetensors_header(const TestTensors& tensors);
std::string with_length(const std::string& header);

std::string read_file(const std::filesystem::path& path);

// A few random changes within the first `reach` bytes.
std::string mutate(std::string bytes, size_t reach, std::mt19937& random);

// The message of the Error that `action` throws, or "" if it throws none.
std::string error_of(const std::function<void()>& action);

class ModelFolder {
 public:
  ModelFolder();
  ~ModelFolder();
  ModelFolder(const ModelFolder&) = delete;
  ModelFolder& operator=(const ModelFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

  void write(const std::string& file_name, const std::string& bytes) const;
  // `patch` is a JSON merge patch: its null removes a field.
  void write_config(const std::string& config, const std::string& patch = "{}") const;
  // One model.safetensors, or shards and their index. Sparse files hold zeros, and take no room.
  void write_tensors(const TestTensors& tensors, int num_shards = 1, bool is_sparse = false) const;

  std::string error(LoadFormat format = LoadFormat::kSafetensors) const;

 private:
  std::filesystem::path path_;
};

}  // namespace qwick
