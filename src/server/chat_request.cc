#include "server/chat_request.h"

#include <fmt/core.h>

#include <optional>

#include "server/json_writer.h"
#include "server/openai_request.h"

namespace qwick {
namespace {

Role read_role(const Field& field) {
  const std::string& role = field.string();
  if (role == "system") return Role::kSystem;
  if (role == "developer") return Role::kDeveloper;
  if (role == "user") return Role::kUser;
  if (role == "assistant") return Role::kAssistant;
  if (role == "tool") return Role::kTool;
  field.reject(fmt::format("must be system, developer, user, assistant or tool, but is '{:.40}'", role));
}

std::string read_part(const Field& part) {
  if (part.is_string()) return part.string();
  if (!part.is_object()) part.reject_type("an object");
  const std::string type = part["type"].string();
  if (type != "text" && type != "refusal") {
    part.reject(fmt::format(
        "is of type '{:.40}', but only text is supported: no pictures, video, audio or files", type));
  }
  return part[type].string();
}

std::string read_content(const Field& content) {
  if (content.is_string()) return content.string();
  if (content && !content.is_array()) content.reject_type("a string or an array of parts");
  std::string text;
  for (size_t i = 0; i < content.size(); ++i) text += read_part(content.at(i));
  return text;
}

ToolCall read_tool_call(const Field& call) {
  const Field function = call["function"];
  const Field arguments = function["arguments"];
  return {.id = call["id"].string_or(""),
          .name = function["name"].string(),
          .arguments = arguments.is_object() ? arguments.json_text() : arguments.string_or("")};
}

Message read_message(const Field& field) {
  if (!field.is_object()) field.reject_type("an object");
  reject_unsupported(field, {"function_call", "audio", "images"});
  Message message{.role = read_role(field["role"]), .text = read_content(field["content"])};
  if (message.role == Role::kTool) message.tool_call_id = field["tool_call_id"].string_or("");
  if (message.role != Role::kAssistant) return message;
  message.reasoning = field["reasoning_content"].string_or("");
  if (message.reasoning.empty()) message.reasoning = field["reasoning"].string_or("");
  const Field calls = field["tool_calls"];
  for (size_t i = 0; i < calls.size(); ++i) message.tool_calls.push_back(read_tool_call(calls.at(i)));
  return message;
}

// The ways that clients switch thinking other than through the template's variable. The first one wins.
std::optional<bool> read_thinking_switch(const Field& body) {
  if (const Field enable = body["enable_thinking"]) return enable.boolean_or(true);
  if (body["reasoning_effort"].string_or("") == "none") return false;
  if (const Field reasoning = body["reasoning"];
      reasoning.is_object() && reasoning["effort"].string_or("") == "none") {
    return false;
  }
  if (const Field thinking = body["thinking"]; thinking.is_object() && thinking["type"]) {
    return thinking["type"].string() != "disabled";
  }
  if (const Field think = body["think"]) return think.is_string() || think.boolean_or(true);
  return std::nullopt;
}

std::string read_template_kwargs(const Field& body) {
  const Field kwargs = body["chat_template_kwargs"];
  const std::optional<bool> thinks = kwargs["enable_thinking"] ? std::nullopt : read_thinking_switch(body);
  if (!thinks) return kwargs ? kwargs.json_text() : "";
  std::string text;
  JsonWriter json(text);
  json.begin_object().key("enable_thinking").raw(*thinks ? "true" : "false");
  kwargs.for_each_member([&](std::string_view key, const Field& value) {
    if (key != "enable_thinking") json.key(key).raw(value.json_text());
  });
  json.end_object();
  return text;
}

}  // namespace

Conversation read_conversation(const Field& body) {
  reject_unsupported(body, {"chat_template", "continue_final_message", "documents"});
  const Field messages = body["messages"];
  if (!messages.is_array()) messages.reject_type("an array");
  if (messages.size() == 0) messages.reject("must hold at least one message");
  Conversation conversation{.template_kwargs = read_template_kwargs(body),
                            .add_generation_prompt = body["add_generation_prompt"].boolean_or(true)};
  for (size_t i = 0; i < messages.size(); ++i) conversation.messages.push_back(read_message(messages.at(i)));
  return conversation;
}

}  // namespace qwick
