#pragma once

// A chat, the same whichever API brought it. All text is UTF-8.

#include <optional>
#include <string>
#include <vector>

#include "base/cache_owner.h"
#include "chat/attachment.h"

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

  std::vector<Attachment> attachments;  // in the order of their places in the text
};

enum class ToolChoice { kAuto, kNone, kRequired, kNamed };

// What the content of a reply must be.
struct OutputFormat {
  enum class Kind { kText, kJsonObject, kJsonSchema, kRegex, kChoice, kGrammar };
  Kind kind = Kind::kText;
  std::string text;  // the schema's JSON text, the regular expression or the EBNF
  std::vector<std::string> choices;
  bool is_strict = false;  // a keyword of the schema that cannot be enforced is refused, not ignored
};

struct Conversation {
  // The blocks of a system prompt, and the reasoning, text and calls of one reply, may each be a message.
  std::vector<Message> messages;

  // Each is the JSON text of {"type": "function", "function": {"name": ..., "parameters": ...}}. The
  // function may have "strict": true.
  std::vector<std::string> tools;
  ToolChoice tool_choice = ToolChoice::kAuto;  // the prompt lists the tools whatever this is
  std::string chosen_tool;                     // for kNamed
  bool allows_parallel_calls = true;
  OutputFormat output_format;

  // The JSON text of an object of further template variables, such as enable_thinking; empty for none.
  // Naming `messages` or `tools` in it is refused.
  std::string template_kwargs;
  // Each of these three counts only where those before it, template_kwargs first, say nothing.
  std::optional<bool> thinks;
  std::string reasoning_effort;         // any API's word; "none" turns thinking off, and the others on
  std::string default_template_kwargs;  // the server's

  bool add_generation_prompt = true;
  bool continues_reply = false;  // the last message is the start of the reply, and the model goes on from it

  CacheOwner owner{};
};

}  // namespace qwick
