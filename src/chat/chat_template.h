#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/reply_parser.h"
#include "text/tokenizer.h"

namespace qwick {

struct Prompt {
  std::vector<TokenId> tokens;
  ThinkBlock think_block = ThinkBlock::kUnopened;  // what the ReplyParser starts from
};

// Turns conversations into prompts with a model's own template. Any number of threads may use one at once.
class ChatTemplate {
 public:
  // Throws Error if the Jinja source does not parse.
  ChatTemplate(std::string_view source, const Tokenizer& tokenizer);

  // From chat_template.jinja, or else tokenizer_config.json. None for a base model that has no template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& folder, const Tokenizer& tokenizer);

  // Throws InvalidRequest if the conversation is malformed or the template refuses it.
  Prompt render(const Conversation& conversation) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace qwick
