#include "server/token_spelling.h"

#include <fmt/format.h>

namespace qwick {

std::string TokenSpelling::operator()(TokenId token) const {
  const std::string_view text = bytes(token);
  if (uses_ids_ || text.empty()) return fmt::format("token_id:{}", token);
  if (tokenizer_->decode({&token, 1}) == text) return std::string(text);
  std::string escaped = "bytes:";
  for (const unsigned char byte : text) fmt::format_to(std::back_inserter(escaped), "\\x{:02x}", byte);
  return escaped;
}

}  // namespace qwick
