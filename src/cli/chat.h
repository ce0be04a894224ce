#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cli/model_options.h"

namespace qwick {

// What is left unset comes from the model.
struct ChatOptions {
  ModelOptions model;
  std::string system_prompt;
  std::optional<bool> thinks;
  std::optional<float> temperature;
  std::optional<int> max_tokens;
  std::optional<uint64_t> seed;
};

// `qwick chat`. Returns at the end of the input.
void chat(const ChatOptions& options);

}  // namespace qwick
