#include "server/messages_request.h"

#include <fmt/core.h>

#include "server/conversation_fields.h"

namespace qwick {
namespace {

// The blocks that record the use of a hosted tool, which the model is never offered.
bool is_hosted(std::string_view type) {
  return type.ends_with("_tool_use") || type.ends_with("_tool_result");
}

Message read_reply(const Field& content) {
  Message reply{Role::kAssistant};
  for (size_t i = 0; i < content.size(); ++i) {
    const Field block = content.at(i);
    const std::string type = block.member_if_object("type").string_or("");
    if (type == "thinking") {
      reply.reasoning += block["thinking"].string();
    } else if (type == "tool_use") {
      reply.tool_calls.push_back(
          {block["id"].string_or(""), block["name"].string(), read_arguments(block["input"])});
    } else if (type != "redacted_thinking" && !is_hosted(type)) {
      reply.text += read_part(block);
    }
  }
  return reply;
}

Message read_result(const Field& block) {
  const Field content = block["content"];
  std::string text = block["is_error"].boolean_or(false) ? "Error: " : "";
  if (!content.is_array()) text += read_content(content);
  for (size_t i = 0; content.is_array() && i < content.size(); ++i) {
    const Field part = content.at(i);
    // A tool search answers with these. Every tool is in the prompt already, deferred or not.
    const bool is_reference = part.member_if_object("type").string_or("") == "tool_reference";
    append_block(text, is_reference ? fmt::format("The tool {} is available.\n", part["tool_name"].string())
                                    : read_part(part));
  }
  return {.role = Role::kTool, .text = std::move(text), .tool_call_id = block["tool_use_id"].string_or("")};
}

// The results in a user's message come first, and the rest of it is a question.
void add_user_turn(const Field& content, bool is_newest, std::vector<Message>& messages) {
  const size_t first = messages.size();
  std::vector<std::string> texts;
  for (size_t i = 0; i < content.size(); ++i) {
    const Field block = content.at(i);
    if (block.member_if_object("type").string_or("") == "tool_result") {
      messages.push_back(read_result(block));
    } else {
      texts.push_back(read_part(block, is_newest));
    }
  }
  const bool has_results = messages.size() > first;
  std::string question;
  for (const std::string& text : texts) {
    // Claude Code puts these beside results. As questions they would remove the loop's earlier reasoning.
    if (has_results && text.starts_with("<system-reminder>")) {
      messages.back().text += "\n\n" + text;
    } else {
      append_block(question, text);
    }
  }
  if (!has_results || !question.empty()) messages.push_back({Role::kUser, std::move(question)});
}

void add_message(const Field& message, bool is_newest_question, Conversation& conversation) {
  const Role role = read_role(message["role"]);
  const Field content = message["content"];
  if (role == Role::kSystem || role == Role::kDeveloper) {
    add_instructions(role, content, conversation);
  } else if (!content.is_array()) {
    conversation.messages.push_back({role, read_content(content)});
  } else if (role == Role::kAssistant) {
    conversation.messages.push_back(read_reply(content));
  } else {
    add_user_turn(content, is_newest_question, conversation.messages);
  }
}

// A last message of the assistant's is the start of the reply, so an empty one says nothing.
void drop_empty_prefill(std::vector<Message>& messages) {
  if (messages.empty()) return;
  const Message& last = messages.back();
  if (last.role == Role::kAssistant && last.text.empty() && last.reasoning.empty() && last.tool_calls.empty())
    messages.pop_back();
}

void add_tool(const Field& tool, Conversation& conversation) {
  const Field schema = tool["input_schema"];
  if (!schema && tool["type"].string_or("custom") != "custom") return warn_of_hosted_tool(tool);
  conversation.tools.push_back(write_tool(tool["name"].string(), tool["description"].string_or(""),
                                          read_schema(schema), tool["strict"].boolean_or(false)));
}

}  // namespace

Conversation read_messages_conversation(const Field& body) {
  const Field config = body["output_config"];
  const Field format = config["format"] ? config["format"] : body["output_format"];
  Conversation conversation = read_settings(body, format);
  if (format) conversation.output_format.is_strict = true;  // this API has no other kind
  conversation.reasoning_effort = config["effort"].string_or(conversation.reasoning_effort);

  if (const Field system = body["system"]) add_instructions(Role::kSystem, system, conversation);
  const Field messages = body["messages"];
  const size_t newest_question = find_newest_question(messages);
  for (size_t i = 0; i < messages.size(); ++i)
    add_message(messages.at(i), i == newest_question, conversation);
  drop_empty_prefill(conversation.messages);

  const Field tools = body["tools"];
  for (size_t i = 0; i < tools.size(); ++i) add_tool(tools.at(i), conversation);
  const Field choice = body["tool_choice"];
  read_tool_choice(choice["type"], choice["name"], conversation);
  if (choice["disable_parallel_tool_use"].boolean_or(false)) conversation.allows_parallel_calls = false;
  return conversation;
}

}  // namespace qwick
