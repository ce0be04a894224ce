#include "chat/chat_template.h"

#include <algorithm>

#include "base/error.h"
#include "chat/normalize.h"
#include "chat/settings_file.h"
#include "checkpoint/model_file.h"
#include "text/jinja/template.h"
#include "text/unicode.h"

namespace qwick {
namespace {

using jinja::Dict;
using jinja::Text;
using jinja::Value;

constexpr const char* kTemplateFile = "chat_template.jinja";

Text request_text(const std::string& text) {
  if (find_invalid_utf8(text) != std::string::npos) throw InvalidRequest("a message is not valid UTF-8");
  return Text(MarkedText::from_request(text));
}

Value parse_object(std::string_view json, std::string_view what) {
  try {
    Value value = jinja::parse_json(json);
    if (value.get_dict() == nullptr) throw Error("it is {}", value.describe());
    return value;
  } catch (const Error& error) {
    throw InvalidRequest("{} must be a JSON object, but {}", what, error.what());
  }
}

// Bad arguments are shown as they are, because a refusal would repeat on every later turn.
Value to_arguments(const std::string& json, const TemplateTraits& traits) {
  const Text raw = request_text(json);
  if (jinja::strip_space(json, jinja::Sides::kLeft).empty()) return Dict();
  try {
    return parse_object(json, "arguments");
  } catch (const InvalidRequest&) {
    if (traits.takes_raw_arguments) return raw;
    Dict wrapper;
    wrapper.set("arguments", raw);
    return wrapper;
  }
}

Value to_value(const ToolCall& call, const TemplateTraits& traits) {
  Dict function;
  function.set("name", request_text(call.name));
  function.set("arguments", to_arguments(call.arguments, traits));
  Dict result;
  result.set("id", request_text(call.id));
  result.set("type", Text::trusted("function"));
  result.set("function", std::move(function));
  return result;
}

Value to_value(const Message& message, const TemplateTraits& traits) {
  Dict result;
  result.set("role", Text::trusted(message.role == Role::kUser        ? "user"
                                   : message.role == Role::kAssistant ? "assistant"
                                   : message.role == Role::kTool      ? "tool"
                                                                      : "system"));
  result.set("content", request_text(message.text));
  if (!message.reasoning.empty()) result.set("reasoning_content", request_text(message.reasoning));
  if (!message.tool_call_id.empty()) result.set("tool_call_id", request_text(message.tool_call_id));
  std::vector<Value> calls;
  calls.reserve(message.tool_calls.size());
  for (const ToolCall& call : message.tool_calls) calls.push_back(to_value(call, traits));
  if (!calls.empty()) result.set("tool_calls", Value::list(std::move(calls)));
  return result;
}

// Those that transformers passes, but for the messages.
Dict make_variables(const Conversation& conversation, const Tokenizer& tokenizer) {
  Dict variables;
  for (const auto& [name, text] : tokenizer.named_tokens()) variables.set(name.c_str(), Text::trusted(text));
  variables.set("add_generation_prompt", conversation.add_generation_prompt);
  variables.set("documents", jinja::None());
  if (!conversation.template_kwargs.empty()) {
    const Value kwargs = parse_object(conversation.template_kwargs, "chat_template_kwargs");
    for (const auto& [key, value] : kwargs.get_dict()->entries()) {
      const std::string_view name = key.as_text().view();
      if (name == "messages" || name == "tools")
        throw InvalidRequest("chat_template_kwargs cannot set {}", name);
      variables.set(key, value);
    }
  }
  std::vector<Value> tools;
  tools.reserve(conversation.tools.size());
  for (const std::string& tool : conversation.tools) tools.push_back(parse_object(tool, "a tool"));
  variables.set("tools", tools.empty() ? jinja::None() : Value::list(std::move(tools)));
  return variables;
}

// Only a tag that the template wrote counts.
ThinkBlock find_think_block(const MarkedText& prompt) {
  const std::string_view text = jinja::strip_space(prompt.str(), jinja::Sides::kRight);
  const auto ends_with = [&](std::string_view tag) {
    return text.ends_with(tag) && !prompt.has_mark(text.size() - tag.size(), text.size());
  };
  if (ends_with(kThinkOpener)) return ThinkBlock::kOpen;
  return ends_with(kThinkCloser) ? ThinkBlock::kClosed : ThinkBlock::kUnopened;
}

// The setting is one template, or a list of named ones.
std::string_view choose_source(const Value& setting) {
  if (setting.get_list() == nullptr) return setting.as_text().view();
  for (const Value& entry : setting.get_list()->items) {
    const Value* name = entry.get_dict() != nullptr ? entry.get_dict()->find("name") : nullptr;
    const Value* source = name != nullptr ? entry.get_dict()->find("template") : nullptr;
    if (source != nullptr && name->as_text().view() == "default") return source->as_text().view();
  }
  throw Error("none is named 'default'");
}

}  // namespace

struct ChatTemplate::Parts {
  jinja::Template jinja;
  TemplateTraits traits;
  Tokenizer tokenizer;

  MarkedText render(const std::vector<Message>& messages, Dict& variables) const {
    std::vector<Value> values;
    values.reserve(messages.size());
    for (const Message& message : messages) values.push_back(to_value(message, traits));
    variables.set("messages", Value::list(std::move(values)));
    try {
      return jinja.render(variables);
    } catch (const jinja::Raised& error) {
      throw InvalidRequest("the chat template refuses this conversation: {}", error.what());
    } catch (const Error& error) {
      throw InvalidRequest("the chat template fails on this conversation at {}", error.what());
    }
  }
};

ChatTemplate::ChatTemplate(std::string_view source, const Tokenizer& tokenizer)
    : parts_(std::make_shared<Parts>(Parts{jinja::Template(source), TemplateTraits(source), tokenizer})) {}

std::optional<ChatTemplate> ChatTemplate::load(const std::filesystem::path& folder,
                                               const Tokenizer& tokenizer) {
  const bool has_own_file = std::filesystem::exists(folder / kTemplateFile);
  const auto path = folder / (has_own_file ? kTemplateFile : kTokenizerConfigFile);
  Value setting = jinja::None();
  if (has_own_file) {
    setting = Text::trusted(map_model_file(path)->text());
  } else if (const Dict settings = read_settings_file(path);
             const Value* found = settings.find("chat_template")) {
    setting = *found;
  }
  if (setting.is<jinja::None>()) return std::nullopt;
  try {
    return ChatTemplate(choose_source(setting), tokenizer);
  } catch (const Error& error) {
    throw Error("cannot use the chat template in {}: {}", path.string(), error.what());
  }
}

Prompt ChatTemplate::render(const Conversation& conversation) const {
  if (conversation.messages.empty()) throw InvalidRequest("a conversation needs at least one message");
  Dict variables = make_variables(conversation, parts_->tokenizer);
  std::vector<Message> messages = normalize(conversation.messages, parts_->traits);
  MarkedText text;
  try {
    text = parts_->render(messages, variables);
  } catch (const InvalidRequest&) {
    // Agents trim their history, and Qwen3.5's templates insist on a question: give those an empty one.
    if (std::ranges::any_of(messages, [](const Message& message) { return message.role == Role::kUser; }))
      throw;
    messages.insert(messages.begin() + (messages[0].role == Role::kSystem ? 1 : 0), Message{Role::kUser});
    text = parts_->render(messages, variables);
  }
  Prompt prompt{parts_->tokenizer.encode(text), find_think_block(text)};
  if (prompt.tokens.empty())
    throw InvalidRequest("the chat template makes an empty prompt of this conversation");
  return prompt;
}

}  // namespace qwick
