#include "tests/checkpoint/model_folder.h"

#include <fmt/format.h>

#include <array>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace qwick {
namespace {

size_t dtype_bytes(const std::string& dtype) {
  return dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
}

float draw(uint64_t seed, size_t index) { return static_cast<float>(random_bits(seed, index) % 8 + 1) / 4; }

void append_values(const std::string& seed, const TestTensor& tensor, std::string& out) {
  const size_t width = dtype_bytes(tensor.dtype);
  const uint64_t hash = std::hash<std::string>()(seed);
  const bool is_half = tensor.dtype == "F16";
  for (size_t i = 0, count = tensor.bytes() / width; i < count; ++i) {
    const float value = draw(hash, i);
    const uint32_t bits = width == 4   ? std::bit_cast<uint32_t>(value)
                          : width == 1 ? float_to_fp8(value)
                          : is_half    ? float_to_f16(value)
                                       : float_to_bf16(value);
    out.append(reinterpret_cast<const char*>(&bits), width);
  }
}

}  // namespace

size_t TestTensor::bytes() const {
  size_t total = dtype_bytes(dtype);
  for (const int64_t extent : shape) total *= extent;
  return total;
}

float test_value(const std::string& seed, size_t index) {
  return draw(std::hash<std::string>()(seed), index);
}

std::string with_length(const std::string& header) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header;
}

std::string safetensors_header(const TestTensors& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name, tensor.dtype,
                          fmt::join(tensor.shape, ","), offset, offset + tensor.bytes());
    offset += tensor.bytes();
  }
  return with_length(header + "}");
}

std::string read_file(const std::filesystem::path& path) { return std::string(MappedFile(path).text()); }

std::string mutate(std::string bytes, size_t reach, std::mt19937& random) {
  constexpr std::array kWords = {"0",  "-1", "1e99", "0.5", "4294967296", "18446744073709551615", "null",
                                 "[]", "{}", "true", "3",   R"("F32")",   R"({"a":[[1]]})"};
  for (size_t changes = 1 + random() % 3; changes > 0 && !bytes.empty(); --changes) {
    const size_t place = random() % std::min(reach, bytes.size());
    const size_t kind = random() % 8;
    // Most changes keep the JSON well formed, to get past its parser.
    const size_t begin = bytes.find_first_of(":[", place);
    const size_t end = bytes.find_first_of(",]}", begin);
    if (kind == 0) {
      bytes[place] = static_cast<char>(random());
    } else if (kind == 1) {
      bytes.erase(place, random() % 40);
    } else if (kind < 5) {
      if (const size_t digit = bytes.find_first_of("0123456789", place); digit != std::string::npos) {
        bytes[digit] = static_cast<char>('0' + random() % 10);
      }
    } else if (end != std::string::npos) {
      bytes.replace(begin + 1, end - begin - 1, kWords[random() % kWords.size()]);
    }
  }
  return bytes;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& failure) {
    return failure.what();
  }
  return "";
}

ModelFolder::ModelFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "qwick-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw Error("cannot make {}", pattern);
  path_ = pattern;
}

ModelFolder::~ModelFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void ModelFolder::write(const std::string& file_name, const std::string& bytes) const {
  // Truncating in place would wait for the disk, and change what an open checkpoint has mapped.
  std::filesystem::remove(path_ / file_name);
  std::ofstream(path_ / file_name, std::ios::binary) << bytes;
}

void ModelFolder::write_config(const std::string& config, const std::string& patch) const {
  nlohmann::json patched = nlohmann::json::parse(config);
  patched.merge_patch(nlohmann::json::parse(patch));
  write("config.json", patched.dump());
}

void ModelFolder::write_tensors(const TestTensors& tensors, int num_shards, bool is_sparse) const {
  const auto shard_name = [&](size_t shard) {
    return num_shards == 1 ? "model.safetensors"
                           : fmt::format("model-{}-of-{}.safetensors", shard + 1, num_shards);
  };
  // Dealt out in turn, so that a matrix and its scales lie in different shards.
  std::vector<TestTensors> shards(num_shards);
  std::vector<std::string> index;
  for (const auto& entry : tensors) {
    const size_t shard = index.size() % num_shards;
    shards[shard].insert(entry);
    index.push_back(fmt::format(R"("{}":"{}")", entry.first, shard_name(shard)));
  }
  if (num_shards > 1) {
    write("model.safetensors.index.json",
          fmt::format(R"({{"metadata":{{"total_size":1}},"weight_map":{{{}}}}})", fmt::join(index, ",")));
  }
  for (size_t shard = 0; shard < shards.size(); ++shard) {
    std::string bytes = safetensors_header(shards[shard]);
    size_t size = bytes.size();
    for (const auto& [name, tensor] : shards[shard]) {
      size += tensor.bytes();
      if (!is_sparse) append_values(tensor.seed.empty() ? name : tensor.seed, tensor, bytes);
    }
    write(shard_name(shard), bytes);
    std::filesystem::resize_file(path_ / shard_name(shard), size);
  }
}

std::string ModelFolder::error(LoadFormat format) const {
  return error_of([&] { const Checkpoint opened(path_, format); });
}

}  // namespace qwick
