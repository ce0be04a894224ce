#pragma once

#include <string>

#include "text/tokenizer.h"

namespace qwick {

// Turns one sequence's tokens into text as they arrive. Each part is valid UTF-8, with U+FFFD for bytes that
// are not, and the parts add up to Tokenizer::decode of all the tokens.
class Detokenizer {
 public:
  // The tokenizer must outlive this.
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens)
      : tokenizer_(&tokenizer), skips_special_tokens_(skip_special_tokens) {}

  // The text that this token completes, which may be none.
  std::string push(TokenId token);

  // After the last token: U+FFFD if a character was left unfinished.
  std::string finish();

 private:
  const Tokenizer* tokenizer_;
  bool skips_special_tokens_;
  std::string unfinished_;  // the first bytes of a character
};

}  // namespace qwick
