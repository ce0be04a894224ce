#include "server/chat_request.h"

#include "server/content_fields.h"
#include "server/conversation_fields.h"
#include "server/openai_request.h"

namespace qwick {
namespace {

ToolCall read_tool_call(const Field& call) {
  const Field function = call["function"];
  return {.id = call["id"].string_or(""),
          .name = function["name"].string(),
          .arguments = read_arguments(function["arguments"])};
}

// Proxies for Claude Code pass its billing header on as the first part of the system message.
bool has_billing_part(const Field& content) {
  return content.is_array() && content.size() > 1 &&
         is_text_starting(content.at(0), "x-anthropic-billing-header:");
}

Message read_reply(const Field& field) {
  Message reply{Role::kAssistant};
  const Field content = field["content"];
  if (!content.is_array()) add_content(content, Joint::kParts, reply);
  for (size_t i = 0; content.is_array() && i < content.size(); ++i) {
    // Clients that serve several vendors keep reasoning among the parts.
    const Field part = content.at(i);
    const std::string type = part.member_if_object("type").string_or("");
    if (type == "thinking" || type == "reasoning") {
      reply.reasoning += read_message(reply.role, part[type] ? part[type] : part["text"], Joint::kParts).text;
    } else if (type != "redacted_thinking") {
      add_part(part, Joint::kParts, reply);
    }
  }
  for (const Field& reasoning : {field["reasoning"], field["reasoning_content"]}) {
    if (reasoning && !reasoning.string().empty()) reply.reasoning = reasoning.string();
  }
  const Field calls = field["tool_calls"];
  for (size_t i = 0; i < calls.size(); ++i) reply.tool_calls.push_back(read_tool_call(calls.at(i)));
  return reply;
}

void add_message(const Field& field, Conversation& conversation) {
  reject_unsupported(field, {"function_call", "audio", "images"});
  const Role role = read_role(field["role"]);
  const Field content = field["content"];
  if (role == Role::kSystem && has_billing_part(content))
    return add_instructions(role, content, conversation);
  if (role == Role::kAssistant) return conversation.messages.push_back(read_reply(field));
  Message& message = conversation.messages.emplace_back(read_message(role, content, Joint::kParts));
  if (role == Role::kTool) message.tool_call_id = field["tool_call_id"].string_or("");
}

// As the client wrote it, since the template prints all of it.
std::string read_tool(const Field& tool) {
  if (!tool.is_object()) tool.reject_type("an object");
  if (tool["type"].string_or("function") != "function") tool["type"].reject("must be 'function'");
  const Field function = tool["function"];
  if (!function["name"].is_string()) function["name"].reject_type("a string");
  return tool.json_text();
}

}  // namespace

Conversation read_conversation(const Field& body) {
  Conversation conversation = read_settings(body, body["response_format"]);
  conversation.add_generation_prompt = body["add_generation_prompt"].boolean_or(true);
  const Field messages = body["messages"];
  check_messages(messages);
  for (size_t i = 0; i < messages.size(); ++i) add_message(messages.at(i), conversation);

  const Field tools = body["tools"];
  for (size_t i = 0; i < tools.size(); ++i) conversation.tools.push_back(read_tool(tools.at(i)));
  const Field choice = body["tool_choice"];
  const Field function = choice.member_if_object("function");
  read_tool_choice(choice.is_object() ? choice["type"] : choice, function["name"], conversation);
  return conversation;
}

}  // namespace qwick
