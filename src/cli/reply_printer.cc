#include "cli/reply_printer.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdio>
#include <string>

namespace qwick {
namespace {

// `text` is UTF-8. A control character becomes its picture from U+2400 on, or U+FFFD where it has none.
std::string without_controls(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    if (byte == '\r') continue;
    if (byte < ' ' && byte != '\n' && byte != '\t') {
      shown += {'\xE2', '\x90', static_cast<char>(0x80 + byte)};
    } else if (byte == 0x7F) {
      shown += "\u2421";
    } else if (byte == 0xC2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xA0) {
      shown += "\uFFFD";
      ++i;
    } else {
      shown += text[i];
    }
  }
  return shown;
}

// Each piece resets the style, so that the terminal is left clean however the program ends.
void write(std::FILE* out, std::string_view text, bool is_dim) {
  const bool has_style = is_dim && isatty(fileno(out)) != 0;
  fmt::print(out, "{}{}{}", has_style ? "\x1b[2m" : "", without_controls(text), has_style ? "\x1b[0m" : "");
  std::fflush(out);
}

std::FILE* reasoning_stream() { return isatty(STDOUT_FILENO) != 0 ? stdout : stderr; }

}  // namespace

void ReplyPrinter::print(const ReplyEvent& event) {
  const bool is_reasoning = event.kind == ReplyEvent::Kind::kReasoning;
  if (!is_reasoning && last_kind_ == ReplyEvent::Kind::kReasoning) write(reasoning_stream(), "\n\n", false);
  write(is_reasoning ? reasoning_stream() : stdout, event.text, is_reasoning);
  last_kind_ = event.kind;
}

void ReplyPrinter::finish() {
  write(last_kind_ == ReplyEvent::Kind::kReasoning ? reasoning_stream() : stdout, "\n", false);
}

void ReplyPrinter::print_note(std::string_view note) {
  write(stderr, note, true);
  write(stderr, "\n", false);
}

}  // namespace qwick
