#include "chat/gguf_template.h"

#include <spdlog/spdlog.h>

#include "chat/normalize.h"
#include "chat/official_templates.h"

namespace qwick {
namespace {

struct OfficialTemplate {
  std::string_view family;
  std::string_view source;
};

// An edited template keeps the switches of the one that it came from, and failing that the name tells.
std::optional<OfficialTemplate> find_official(const GgufFile& model, std::string_view edited) {
  using enum TemplateFamily;
  const TemplateFamily family = TemplateTraits(edited).family;
  const std::string_view architecture = model.text("general.architecture");
  const auto is_named = [&](std::string_view part) {
    return model.text("general.name").find(part) != std::string_view::npos;
  };
  if (architecture.starts_with("qwen35")) {
    if (is_named("3.8") || (family == kQwen38 && !is_named("3.6") && !is_named("3.5")))
      return {{"Qwen3.8", official_templates::qwen38}};
    if (is_named("3.6") || (family == kQwen36 && !is_named("3.5")))
      return {{"Qwen3.6", official_templates::qwen36}};
    // The 0.8B and the 2B think only when asked to.
    const bool is_small = architecture == "qwen35" && model.number("qwen35.embedding_length") <= 2048;
    return {{"Qwen3.5", is_small ? official_templates::qwen35_small : official_templates::qwen35}};
  }
  if (architecture == "qwen3next" && (family == kCoder || is_named("Coder")))
    return {{"Qwen3-Coder", official_templates::coder}};
  if (architecture == "qwen3" && !is_named("2507")) return {{"Qwen3", official_templates::qwen3}};
  if (architecture == "qwen2" && (family == kQwq || is_named("QwQ")))
    return {{"QwQ", official_templates::qwq}};
  return std::nullopt;
}

// Jinja that we lack may lie in a branch that only some conversations take.
void try_conversations(const ChatTemplate& chat) {
  Conversation conversation{.messages = {{.role = Role::kUser, .text = "Hello"}}};
  chat.render(conversation);
  conversation.messages = {
      {.role = Role::kSystem, .text = "Be brief."},
      {.role = Role::kUser, .text = "Hello"},
      {.role = Role::kAssistant, .text = "Hello.", .reasoning = "A greeting."},
      {.role = Role::kUser, .text = "What is in a.txt?"},
      {.role = Role::kAssistant,
       .tool_calls = {{.id = "1", .name = "read", .arguments = R"({"path": "a.txt", "lines": [1, 2]})"}}},
      {.role = Role::kTool, .text = "Nothing.", .tool_call_id = "1"}};
  conversation.tools = {R"({"type": "function", "function": {"name": "read", "description": "Reads a file.",
      "parameters": {"type": "object", "required": ["path"], "properties": {
          "path": {"type": "string", "description": "Its name."},
          "lines": {"type": "array", "items": {"type": "integer"}, "description": "Which to read."}}}}})"};
  chat.render(conversation);
}

}  // namespace

std::optional<ChatTemplate> load_gguf_template(const GgufFile& model, const Tokenizer& tokenizer) {
  const std::string_view source = model.text("tokenizer.chat_template");
  if (source.empty()) return std::nullopt;
  const std::optional<OfficialTemplate> official = find_official(model, source);
  try {
    ChatTemplate own(source, tokenizer);
    if (official) try_conversations(own);
    return own;
  } catch (const Error& error) {
    if (!official) throw Error("cannot use the chat template in {}: {}", model.name(), error.what());
    spdlog::warn("Using {}'s official chat template, since the one in {} cannot be rendered: {}",
                 official->family, model.name(), error.what());
    return ChatTemplate(official->source, tokenizer);
  }
}

}  // namespace qwick
