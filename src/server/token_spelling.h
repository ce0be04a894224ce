#pragma once

#include <string>

#include "text/tokenizer.h"

namespace qwick {

// How a token is written beside its log-probability.
class TokenSpelling {
 public:
  // `tokenizer` may be null.
  TokenSpelling(const Tokenizer* tokenizer, bool uses_ids) : tokenizer_(tokenizer), uses_ids_(uses_ids) {}

  // Its text; "bytes:\xe2\x80" for part of a character; "token_id:7" where it has no text, or on request.
  std::string operator()(TokenId token) const;
  std::string_view bytes(TokenId token) const { return tokenizer_ ? tokenizer_->token_bytes(token) : ""; }

 private:
  const Tokenizer* tokenizer_;
  bool uses_ids_;
};

}  // namespace qwick
