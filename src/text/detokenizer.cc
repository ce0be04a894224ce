#include "text/detokenizer.h"

#include "text/unicode.h"

namespace qwick {

std::string Detokenizer::push(TokenId token) {
  std::string text;
  if (skips_special_tokens_ && tokenizer_->is_special(token)) return text;
  unfinished_ += tokenizer_->token_bytes(token);
  move_as_utf8(unfinished_, text, /*is_final=*/false);
  return text;
}

std::string Detokenizer::finish() {
  std::string text;
  move_as_utf8(unfinished_, text, /*is_final=*/true);
  return text;
}

}  // namespace qwick
