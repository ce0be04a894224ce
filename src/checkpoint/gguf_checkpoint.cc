// Checkpoint's way with GGUF: the model's shards, and the files beside them with its MTP layer and vision
// tower.

#include <spdlog/spdlog.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf_choice.h"
#include "checkpoint/gguf_config.h"
#include "checkpoint/gguf_source.h"
#include "checkpoint/tensor_names.h"
#include "checkpoint/vision_files.h"

namespace qwick {
namespace {

// Calls read(file) with the named file, whose faults are errors, or else with the first that fits of those
// beside the model. Returns why the first of those did not, if none did.
template <typename Read>
std::string read_companion(const GgufFile& model, const std::string& named, Companion kind,
                           const Read& read) {
  const char* part = kind == Companion::kTower ? "Vision tower" : "MTP layer";
  std::string first_failure;
  for (const std::string& path : named.empty() ? find_companions(model.name(), kind) : std::vector{named}) {
    try {
      const GgufFile file(path);
      if (named.empty()) expect_same_release(file, model);
      read(file);
      if (named.empty()) spdlog::info("{}: {}", part, path);
      return "";
    } catch (const Error& failure) {
      if (!named.empty()) throw;
      if (first_failure.empty()) first_failure = failure.what();
    }
  }
  if (!first_failure.empty())
    spdlog::warn("{}: none of the files beside the model fits. {}", part, first_failure);
  return first_failure;
}

// Llama 3's scaling comes as a divisor for each frequency.
void divide_frequencies(GgufSource& source, const std::string& file_name, std::vector<float>& frequencies) {
  constexpr const char* kName = "rope_divisors";
  if (!source.holds(kName, false)) return;
  const std::vector<float> divisors = source.vector(kName, {std::ssize(frequencies)}, VectorRole::kGain);
  for (size_t i = 0; i < frequencies.size(); ++i) {
    if (divisors[i] < 1)
      throw Error("{}: rope_freqs.weight holds {}, which is below 1", file_name, divisors[i]);
    frequencies[i] /= divisors[i];
  }
}

}  // namespace

void Checkpoint::read_gguf(ConfigFile& file, const ConfigOverrides& overrides) {
  if (!overrides.quantization.empty() && overrides.quantization != "gguf") {
    throw Error("--quantization is {:.40}, but a GGUF file is used as it is", overrides.quantization);
  }
  const GgufFile model(path_);
  const int num_layers = static_cast<int>(file.model.layers.size());
  GgufSource source(model, num_layers, storage_);
  if (source.holds("mtp.fc.weight", false) && !source.holds("model.layers.0.input_layernorm.weight", false))
    throw Error("{} is an MTP layer, not a model: name the model, and this with --mtp", model.name());
  tensors_ = read_decoder(file, source);
  divide_frequencies(source, model.name(), file.model.rope_frequencies);
  account_ = {.decoder = source.taken(), .spare_mtp = source.account_for_rest()};

  if (!overrides.mtp.empty() || (file.layout.is_hybrid && !tensors_.mtp)) {
    read_companion(model, overrides.mtp, Companion::kMtp, [&](const GgufFile& layer) {
      // It also holds an embedding and a head, but the model's own are already there.
      GgufSource own(layer, num_layers, storage_);
      tensors_.mtp = read_mtp(file, own);
    });
  }

  if (overrides.language_model_only) {
    why_no_vision_ = "--language-model-only was given";
  } else if (!overrides.mmproj.empty() || file.model.model_type.starts_with("qwen3_5")) {
    why_no_vision_ = read_companion(model, overrides.mmproj, Companion::kTower, [&](const GgufFile& tower) {
      const VisionConfig config = read_gguf_vision_config(tower, model, file.model);
      GgufSource own(tower, 0, storage_);
      std::optional<VisionTensors> tensors = read_vision_tensors(config, own);
      if (!tensors) throw Error("{} lacks the tensor v.patch_embd.weight", tower.name());
      own.account_for_rest();
      account_.vision = own.taken();
      vision_ = {config, std::move(*tensors)};
    });
    if (!vision_ && why_no_vision_.empty())
      why_no_vision_ = "no mmproj file lies beside the model, and --mmproj names none";
  }
}

}  // namespace qwick
