#include "server/responses_request.h"

#include <fmt/core.h>

#include "server/conversation_fields.h"
#include "server/free_text.h"
#include "server/openai_request.h"

namespace qwick {
namespace {

std::string flat_name(const std::string& group, const std::string& name) {
  return group + (group.empty() || group.ends_with("__") ? "" : "__") + name;
}

std::string read_flat_name(const Field& item) {
  return flat_name(item["namespace"].string_or(""), item["name"].string());
}

// The model reads a grammar as advice; it is not enforced.
std::string describe_free_text(const Field& format) {
  if (!format["definition"]) return "The tool's input, as plain text.";
  return fmt::format("The tool's input, as plain text that follows this {} grammar:\n{}",
                     format["syntax"].string_or("lark"), format["definition"].string());
}

void add_tool(const Field& tool, const std::string& group, const std::string& preface,
              ResponsesRequest& request) {
  const std::string type = tool["type"].string();
  if (type != "function" && type != "custom") return warn_of_hosted_tool(tool);
  const ClientTool known{group, tool["name"].string(), type == "custom"};
  const std::string name = flat_name(group, known.name);
  if (!request.tools.emplace(name, known).second) {
    tool["name"].reject(fmt::format("gives a second tool the name '{:.100}'", name));
  }
  const std::string parameters = known.is_custom ? free_text_schema(describe_free_text(tool["format"]))
                                                 : read_schema(tool["parameters"]);
  request.conversation.tools.push_back(write_tool(name, preface + tool["description"].string_or(""),
                                                  parameters, tool["strict"].boolean_or(false)));
}

// A namespace's description is given once, with its first tool.
void add_namespace(const Field& group, ResponsesRequest& request) {
  const std::string description = group["description"].string_or("");
  const Field tools = group["tools"];
  for (size_t i = 0; i < tools.size(); ++i) {
    add_tool(tools.at(i), group["name"].string(), i > 0 || description.empty() ? "" : description + "\n\n",
             request);
  }
}

void add_item(const Field& item, bool is_newest_question, Conversation& conversation) {
  std::vector<Message>& messages = conversation.messages;
  const std::string type = item["type"].string_or("message");
  const Field content = item["content"];
  if (type == "message") {
    const Role role = read_role(item["role"]);
    if (role == Role::kSystem || role == Role::kDeveloper)
      return add_instructions(role, content, conversation);
    messages.push_back(
        {role, role == Role::kAssistant ? read_content(content) : read_blocks(content, is_newest_question)});
  } else if (type == "agent_message") {  // what one of Codex's agents tells another
    messages.push_back({Role::kUser, read_blocks(content)});
  } else if (type == "reasoning") {
    std::string reasoning = read_content(content);
    if (reasoning.empty()) reasoning = read_blocks(item["summary"]);
    if (!reasoning.empty()) messages.push_back({.role = Role::kAssistant, .reasoning = std::move(reasoning)});
  } else if (type == "function_call" || type == "custom_tool_call") {
    ToolCall call{item["call_id"].string_or(""), read_flat_name(item),
                  type == "function_call" ? read_arguments(item["arguments"])
                                          : free_text_arguments(item["input"].string_or(""))};
    messages.push_back({.role = Role::kAssistant, .tool_calls = {std::move(call)}});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back({.role = Role::kTool,
                        .text = read_blocks(item["output"]),
                        .tool_call_id = item["call_id"].string_or("")});
  } else if (type == "item_reference") {
    item.reject("refers to a stored item, but nothing is stored: set 'store' to false and send whole items");
  } else if (!type.ends_with("_call") && !type.ends_with("_output")) {  // those record a hosted tool's use
    item.reject(fmt::format("is of type '{:.40}', which is not supported", type));
  }
}

}  // namespace

ResponsesRequest read_responses_request(const Field& body) {
  for (const Field& stored : {body["previous_response_id"], body["conversation"], body["prompt"]}) {
    if (stored) stored.reject("is not supported, as nothing is stored: send the whole history in 'input'");
  }
  reject_unsupported(body, {"background"});
  const Field text = body["text"];
  ResponsesRequest request{read_settings(body, text["format"])};
  Conversation& conversation = request.conversation;

  if (const Field instructions = body["instructions"])
    add_instructions(Role::kSystem, instructions, conversation);
  const Field input = body["input"];
  if (input.is_string()) {
    conversation.messages.push_back({Role::kUser, input.string()});
  } else {
    const size_t newest_question = find_newest_question(input);
    for (size_t i = 0; i < input.size(); ++i) add_item(input.at(i), i == newest_question, conversation);
  }

  const Field tools = body["tools"];
  for (size_t i = 0; i < tools.size(); ++i) {
    const Field tool = tools.at(i);
    tool["type"].string() == "namespace" ? add_namespace(tool, request) : add_tool(tool, "", "", request);
  }
  const Field choice = body["tool_choice"];
  read_tool_choice(choice.is_object() ? choice["type"] : choice, choice.member_if_object("name"),
                   conversation);
  if (conversation.tool_choice == ToolChoice::kNamed) conversation.chosen_tool = read_flat_name(choice);
  return request;
}

}  // namespace qwick
