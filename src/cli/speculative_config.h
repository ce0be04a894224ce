#pragma once

#include <string_view>

#include "engine/speculator.h"

namespace qwick {

// Reads the JSON of vLLM's --speculative-config. Throws Error for what cannot be honoured.
Speculation parse_speculative_config(std::string_view text);

}  // namespace qwick
