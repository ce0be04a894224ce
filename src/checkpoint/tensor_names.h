#pragma once

// The names and shapes of the tensors in each family's safetensors checkpoints. GGUF files answer to the same
// names.

#include <string_view>

#include "checkpoint/config_file.h"
#include "checkpoint/model_tensors.h"
#include "checkpoint/tensor_source.h"

namespace qwick {

ModelTensors read_decoder(const ConfigFile& config, TensorSource& source);
MtpTensors read_mtp(const ConfigFile& config, TensorSource& source);

enum class SpareTensor { kUnknown, kVision, kMtp, kRopeTable };

// What a tensor is that read_decoder left.
SpareTensor classify_spare(const TensorLayout& layout, std::string_view name);

}  // namespace qwick
