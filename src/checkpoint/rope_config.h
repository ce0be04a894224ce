#pragma once

#include <optional>

#include "checkpoint/config_fields.h"
#include "checkpoint/model_config.h"

namespace qwick {

// Fills in the rotary size, RoPE's frequencies and scale, and the window, given the model's type and head
// size. `yarn_factor` replaces the config's, or turns YaRN on.
void read_rope(const Fields& text, bool is_hybrid, std::optional<double> yarn_factor, ModelConfig& model);

}  // namespace qwick
