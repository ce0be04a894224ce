#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/cache_owner.h"
#include "base/numbers.h"
#include "text/marked_text.h"
#include "text/tokenizer_spec.h"

namespace qwick {

class TokenCache;

// Byte-level BPE that gives the ids of the `tokenizers` library. Any number of threads may use one at once,
// and copies share their tables.
class Tokenizer {
 public:
  // Both throw Error for a tokenizer that is damaged or of an unsupported kind.
  explicit Tokenizer(const TokenizerSpec& spec);
  static Tokenizer load(const std::filesystem::path& model);  // a folder or a GGUF file

  // For raw prompts: every added token in the text is recognised. `add_special_tokens` puts around it what
  // the model expects, such as Llama 3's BOS. Throws InvalidRequest for text that is not valid UTF-8 or
  // has a single word of over 4 MiB.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens = false) const;

  // For rendered chats: the spelling of a special token stays ordinary text where a request wrote it. A
  // `cache` keeps the tokens of the spans between added tokens.
  std::vector<TokenId> encode(const MarkedText& text, TokenCache* cache = nullptr,
                              CacheOwner owner = {}) const;

  // Always valid UTF-8. Use a Detokenizer for tokens that arrive one at a time.
  std::string decode(std::span<const TokenId> tokens, bool skip_special_tokens = false) const;

  // One more than the largest defined id. A model's embedding may have more rows.
  int size() const;

  // May be part of a character. Empty for an id that is not defined.
  std::string_view token_bytes(TokenId token) const;
  bool is_special(TokenId token) const;

  // The id of the added token with this text, such as "</think>".
  std::optional<TokenId> find_added_token(std::string_view text) const;

  // Such as "eos_token" -> "<|im_end|>".
  const std::map<std::string, std::string>& named_tokens() const;

 private:
  struct Tables;
  std::shared_ptr<const Tables> tables_;
};

}  // namespace qwick
