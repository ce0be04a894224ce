#include "checkpoint/file_source.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "checkpoint/model_file.h"

namespace qwick {
namespace {

std::set<std::string> find_shards(const std::filesystem::path& folder) {
  if (exists(folder / kWeightsFile)) return {kWeightsFile};
  if (!exists(folder / kShardIndexFile)) {
    throw Error("{} has neither {} nor {}: only safetensors weights are supported", folder.string(),
                kWeightsFile, kShardIndexFile);
  }
  std::set<std::string> shards = read_shard_names(folder / kShardIndexFile);
  const auto is_missing = [&](const std::string& shard) {
    std::error_code ignored;
    return !exists(folder / shard, ignored);
  };
  if (const auto first = std::ranges::find_if(shards, is_missing); first != shards.end()) {
    throw Error("{} lacks {} of its {} shards, starting with {}", folder.string(),
                std::ranges::count_if(shards, is_missing), shards.size(), *first);
  }
  return shards;
}

}  // namespace

FileSource::FileSource(std::filesystem::path folder, std::vector<std::unique_ptr<MappedFile>>& files)
    : folder_(std::move(folder)) {
  for (const std::string& shard : find_shards(folder_)) {
    const std::filesystem::path path = folder_ / shard;
    read_safetensors(*files.emplace_back(map_model_file(path)), path, untaken_);
  }
}

StoredRows FileSource::take(const std::string& name, const Shape& shape) {
  const auto node = untaken_.extract(name);
  if (node.empty()) throw Error("{} lacks the tensor {}", folder_.string(), name);
  const FileTensor& tensor = node.mapped();
  if (tensor.shape != shape) {
    throw Error("{}: {} has shape [{}], but the config calls for [{}]", folder_.string(), name,
                fmt::join(tensor.shape, ", "), fmt::join(shape, ", "));
  }
  if (!tensor.dtype->format) {
    throw Error("{}: {} is {}, which is not supported", folder_.string(), name, tensor.dtype->name);
  }
  ++taken_.count;
  taken_.bytes += tensor.bytes.size();
  StoredRows rows = shaped_rows(shape, *tensor.dtype->format);
  rows.values = tensor.bytes.data();
  rows.file = tensor.file;
  return rows;
}

StoredRows FileSource::take_floats(const std::string& name, const Shape& shape) {
  const StoredRows rows = take(name, shape);
  if (rows.format == WeightFormat::kFp8Block) {
    throw Error("{}: {} is FP8, which only projections may be", folder_.string(), name);
  }
  return rows;
}

StoredRows FileSource::matrix(const std::string& name, const Shape& shape, MatrixRole role) {
  StoredRows rows = role == MatrixRole::kEmbedding ? take_floats(name, shape) : take(name, shape);
  if (rows.format == WeightFormat::kF32) {
    throw Error("{}: {} is F32, but matrices must be BF16, F16 or block FP8", folder_.string(), name);
  }
  if (rows.format == WeightFormat::kFp8Block) {
    const StoredRows scales = take_floats(name + "_scale_inv", fp8_scale_shape(name, shape));
    rows.scales = scales.values;
    rows.scale_format = scales.format;
  }
  return rows;
}

std::vector<float> FileSource::vector(const std::string& name, const Shape& shape, VectorRole /*role*/) {
  std::vector<float> values = take_floats(name, shape).decode();
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    throw Error("{}: {} holds an infinity or a NaN", folder_.string(), name);
  }
  return values;
}

float FileSource::scale(const std::string& name) {
  if (const auto found = untaken_.find(name); found != untaken_.end()) {
    Shape& shape = found->second.shape;
    if (std::ranges::count(shape, 1) == std::ssize(shape)) shape = {1};
  }
  const float value = vector(name, {1}, VectorRole::kGain).front();
  if (value <= 0 || !std::isnormal(value)) {
    throw Error("{}: {} is {}, but must be positive", folder_.string(), name, value);
  }
  return value;
}

}  // namespace qwick
