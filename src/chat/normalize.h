#pragma once

#include <string_view>
#include <vector>

#include "chat/chat_template.h"

namespace qwick {

// What a template understands, as far as its source shows.
struct TemplateTraits {
  explicit TemplateTraits(std::string_view source);

  bool has_thinking;
  bool has_tool_responses;  // it shows a tool's result in a user turn that is not a question
  bool takes_raw_arguments;
  bool has_thinking_switch;
  bool has_three_efforts;  // xhigh, medium and low, and it refuses any other
  CallFormat call_format;
  TemplateFamily family;
};

// Rewrites what clients send into what templates accept:
// - Leading system and developer texts become one system message, without Claude Code's billing header.
// - A later one becomes a reminder in the user or tool turn beside it, so earlier turns keep their tokens.
// - The reasoning, text and calls of one reply become one message.
// - Reasoning between think tags moves out of an assistant's text.
// - Tools' results take the order of their calls, since templates print no ids.
std::vector<Message> normalize(const std::vector<Message>& messages, const TemplateTraits& traits);

}  // namespace qwick
