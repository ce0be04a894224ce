#pragma once

// A chat, the same whichever API brought it. All text is UTF-8.

#include <string>
#include <vector>

namespace qwick {

enum class Role { kSystem, kDeveloper, kUser, kAssistant, kTool };

struct ToolCall {
  std::string id;
  std::string name;
  // The text of a JSON object. Empty means no arguments; anything else reaches the prompt as raw text.
  std::string arguments;
};

struct Message {
  Role role = Role::kUser;
  std::string text;  // empty for null content; text parts are joined with nothing between them

  // For an assistant. Reasoning may instead lead the text, between think tags.
  std::string reasoning;
  std::vector<ToolCall> tool_calls;

  std::string tool_call_id;  // for a tool's result: the call that it answers
};

struct Conversation {
  std::vector<Message> messages;

  // Each is the JSON text of {"type": "function", "function": {"name": ..., "parameters": ...}}.
  std::vector<std::string> tools;

  // The JSON text of an object of further template variables, such as enable_thinking; empty for none.
  // Naming `messages` or `tools` in it is refused.
  std::string template_kwargs;

  bool add_generation_prompt = true;
};

}  // namespace qwick
