#pragma once

// A GGUF file's keys, put as config.json would put them, so that one reader checks both and --hf-overrides
// serves both.

#include <nlohmann/json_fwd.hpp>

#include "checkpoint/gguf_file.h"
#include "checkpoint/model_config.h"
#include "checkpoint/vision_config.h"

namespace qwick {

// `model` is a model's only or first file. Throws Error for an unsupported architecture.
nlohmann::json as_config_json(const GgufFile& model);

// The tower of an mmproj file. Throws Error if it is none, or does not fit the model.
VisionConfig read_gguf_vision_config(const GgufFile& tower, const GgufFile& model, const ModelConfig& config);

}  // namespace qwick
