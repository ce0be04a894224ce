#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/dummy_source.h"
#include "checkpoint/file_source.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/vision_files.h"

namespace qwick {
namespace {

// A tensor that nothing explains may be part of the computation, so ignoring it could give wrong answers.
TensorAccount account_for(const FileSource& source, const TensorLayout& layout,
                          const std::filesystem::path& folder) {
  TensorAccount account{.decoder = source.taken()};
  std::vector<std::string_view> unexplained;
  for (const auto& [name, tensor] : source.untaken()) {
    // AutoGPTQ stores a bias for every projection, of zeros where the model has none.
    if (name.ends_with(".bias") && layout.quantization.method == Quantization::Method::kGptq &&
        tensor.is_all_zero())
      continue;
    const SpareTensor kind = classify_spare(layout, name);
    if (kind == SpareTensor::kUnknown) {
      unexplained.push_back(name);
      continue;
    }
    TensorTotals& totals = kind == SpareTensor::kVision ? account.vision
                           : kind == SpareTensor::kMtp  ? account.spare_mtp
                                                        : account.rope_tables;
    ++totals.count;
    totals.bytes += tensor.bytes.size();
  }
  if (!unexplained.empty()) {
    throw Error("{}: the config does not explain the tensor {:.200}{}", folder.string(),
                std::ranges::min(unexplained),
                unexplained.size() > 1 ? fmt::format(", nor {} more", unexplained.size() - 1) : "");
  }
  return account;
}

}  // namespace

Checkpoint::Checkpoint(std::filesystem::path path, LoadFormat format, const ConfigOverrides& overrides)
    : path_(std::move(path)) {
  ConfigFile file = read_config(path_, overrides);
  why_no_vision_ = file.why_no_vision;
  const auto read_vision = [&](TensorSource& source) {
    if (!file.vision) return;
    if (auto tensors = read_vision_tensors(*file.vision, source))
      vision_ = {*file.vision, std::move(*tensors)};
    why_no_vision_ = vision_ ? "" : "the model's files lack the weights of its vision tower";
  };
  if (!file.layout.is_gguf && !(overrides.mmproj.empty() && overrides.mtp.empty())) {
    throw Error("--mmproj and --mtp are for GGUF models, which {} is not", path_.string());
  }
  if (format == LoadFormat::kDummy) {
    file.layout.is_gguf = false;
    DummySource source({file, overrides.quantization});
    tensors_ = read_decoder(file, source);
    read_vision(source);
  } else if (file.layout.is_gguf) {
    read_gguf(file, overrides);
  } else {
    FileSource source(path_, file.layout.quantization, overrides.quantization, storage_);
    tensors_ = read_decoder(file, source);
    account_ = account_for(source, file.layout, path_);
    read_vision(source);
  }
  config_ = std::move(file.model);
}

}  // namespace qwick
