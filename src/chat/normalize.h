#pragma once

#include <string_view>
#include <vector>

#include "chat/conversation.h"

namespace qwick {

// What a template understands, as far as its source shows.
struct TemplateTraits {
  explicit TemplateTraits(std::string_view source);

  bool has_thinking;
  bool has_tool_responses;  // it shows a tool's result in a user turn that is not a question
  bool takes_raw_arguments;
};

// Rewrites what clients send into what templates accept:
// - Leading system and developer texts become one system message.
// - A later one becomes a reminder in the user or tool turn beside it, so that earlier turns keep their
// tokens.
// - Reasoning between think tags moves out of an assistant's text.
// - Tools' results take the order of their calls, since templates print no ids.
std::vector<Message> normalize(const std::vector<Message>& messages, const TemplateTraits& traits);

}  // namespace qwick
