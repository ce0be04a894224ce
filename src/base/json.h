#pragma once

#include <nlohmann/json_fwd.hpp>

namespace qwick {

// Ordered, because the order of a client's keys reaches the prompt. The full library is slow to compile, so
// only sources that use it include <nlohmann/json.hpp>.
using Json = nlohmann::ordered_json;

}  // namespace qwick
