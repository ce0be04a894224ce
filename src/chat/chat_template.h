#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "chat/conversation.h"
#include "chat/reply_parser.h"
#include "engine/request.h"
#include "text/tokenizer.h"

namespace qwick {

struct Prompt {
  std::vector<TokenId> tokens;
  std::vector<PromptBoundary> boundaries;
  std::vector<MediaSpan> media;
  ThinkBlock think_block = ThinkBlock::kUnopened;
  bool thinks = false;      // the block is open, or the model will open it
  bool is_precise = false;  // there are tools, or the content has a format
  ReplyRules rules;         // a ReplyParser takes these and think_block
  // The JSON text of an xgrammar structural tag for all that follows the think block; empty for none.
  std::string grammar;
  CacheOwner owner{};
};

// Whose published sampling values apply, as far as a template shows.
enum class TemplateFamily { kOther, kQwq, kQwen3, kCoder, kQwen35, kQwen36, kQwen38 };

// Turns conversations into prompts with a model's own template. Any number of threads may use one at once.
class ChatTemplate {
 public:
  // Throws Error if the Jinja source does not parse.
  ChatTemplate(std::string_view source, const Tokenizer& tokenizer);

  // From a GGUF file, or a folder's chat_template.jinja or else tokenizer_config.json. None for a base model
  // that has no template.
  static std::optional<ChatTemplate> load(const std::filesystem::path& model, const Tokenizer& tokenizer);

  // Its attachments must have been opened. Throws InvalidRequest if the conversation is malformed or the
  // template refuses it.
  Prompt render(const Conversation& conversation) const;

  TemplateFamily family() const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

}  // namespace qwick
