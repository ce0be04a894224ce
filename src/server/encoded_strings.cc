#include "server/encoded_strings.h"

#include <cstdint>
#include <optional>

namespace qwick {
namespace {

constexpr size_t kNowhere = std::string_view::npos;
constexpr size_t kFewestBytes = 4096;

size_t find_closing_quote(std::string_view json, size_t opening) {
  size_t quote = json.find('"', opening + 1);
  while (quote != kNowhere && (quote - json.find_last_not_of('\\', quote - 1)) % 2 == 0)
    quote = json.find('"', quote + 1);
  return quote;
}

// With no early exit, so that it is vectorised.
bool is_graphic(std::string_view text) {
  uint8_t has_other = 0;
  for (const char byte : text)
    has_other |= static_cast<uint8_t>(static_cast<uint8_t>(byte - '!') > '~' - '!');
  return has_other == 0;
}

// `text` is all that lies between a string's quotes.
std::optional<std::string> unescape(std::string_view text) {
  std::string plain;
  plain.reserve(text.size());
  for (size_t at = 0; (at = text.find('\\')) != kNowhere; text.remove_prefix(at + 2)) {
    const size_t kind = std::string_view("/nr").find(text[at + 1]);
    if (kind == kNowhere) return std::nullopt;
    plain.append(text.substr(0, at)).push_back("/\n\r"[kind]);
  }
  return std::move(plain.append(text));
}

}  // namespace

SplitJson take_encoded_strings(std::string_view json) {
  SplitJson split;
  size_t copied = 0;
  for (size_t opening = json.find('"'), count = 0; opening != kNowhere; ++count) {
    const size_t closing = find_closing_quote(json, opening);
    if (closing == kNowhere) break;
    const std::string_view text = json.substr(opening + 1, closing - opening - 1);
    if (text.size() >= kFewestBytes && is_graphic(text)) {
      if (std::optional<std::string> plain = unescape(text)) {
        split.strings[count] = std::move(*plain);
        split.rest += json.substr(copied, opening + 1 - copied);
        copied = closing;
      }
    }
    opening = json.find('"', closing + 1);
  }
  if (copied > 0) split.rest += json.substr(copied);
  return split;
}

}  // namespace qwick
