#pragma once

#include "backend/backend.h"
#include "checkpoint/model_tensors.h"

namespace qwick {

// The same tensors, if the back end has room for them or cannot read files. Otherwise those that a token uses
// least stay mapped, and their checkpoint must outlive the decoder.
ModelTensors leave_mapped_if_short(const Backend& backend, ModelTensors tensors);

}  // namespace qwick
