#pragma once

#include <optional>
#include <string>

#include "backend/step_plan.h"
#include "chat/chat_template.h"
#include "checkpoint/model_config.h"

namespace qwick {

// The sampling of a chat request that sets none: what Qwen publishes for the family and mode, and otherwise
// the checkpoint's own.
class ChatSampling {
 public:
  ChatSampling() = default;
  ChatSampling(const ModelConfig& config, TemplateFamily family, const Sampling& checkpoint);

  // `temperature` is the request's, if it has one: 0 brings no penalty.
  Sampling defaults(const Prompt& prompt, std::optional<float> temperature) const;

  // One line for the log.
  std::string describe() const;

 private:
  Sampling thinking_;
  Sampling precise_thinking_;
  Sampling plain_;
};

}  // namespace qwick
