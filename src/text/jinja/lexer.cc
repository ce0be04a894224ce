#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <optional>

#include "base/error.h"
#include "text/jinja/text.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

using Kind = Token::Kind;
constexpr size_t kNowhere = std::string_view::npos;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

bool is_name_letter(char letter) {
  return is_digit(letter) || letter == '_' || (letter >= 'a' && letter <= 'z') ||
         (letter >= 'A' && letter <= 'Z');
}

// Drops a byte order mark and one final newline, and makes every line end in "\n".
std::string clean(std::string_view source) {
  if (source.starts_with("\uFEFF")) source.remove_prefix(3);
  std::string result;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) result += source[i] == '\r' ? '\n' : source[i];
  }
  if (result.ends_with('\n')) result.pop_back();
  return result;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(clean(source)), rest_(source_) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      const size_t tag = find_tag();
      read_text(tag);
      if (tag == kNowhere) break;
      if (const auto size = measure_tag(rest_, "raw")) {
        read_raw(*size);
      } else if (rest_[1] == '#') {
        read_comment();
      } else {
        read_tag();
      }
    }
    add(Kind::kEnd, "");
    return std::move(tokens_);
  }

 private:
  [[noreturn]] void fail(std::string_view message) const { throw Error("line {}: {}", line_, message); }

  void add(Kind kind, std::string_view text) { tokens_.push_back({kind, std::string(text), line_}); }
  char peek(size_t offset) const { return offset < rest_.size() ? rest_[offset] : '\0'; }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_space() { take(rest_.size() - strip_space(rest_, Sides::kLeft).size()); }

  size_t find_tag() const {
    for (size_t brace = 0; (brace = rest_.find('{', brace)) != kNowhere; ++brace) {
      if (const char next = peek(brace + 1); next == '{' || next == '%' || next == '#') return brace;
    }
    return kNowhere;
  }

  // The size of a block tag that holds only `name`, if the text starts with one.
  static std::optional<size_t> measure_tag(std::string_view text, std::string_view name) {
    std::string_view rest = text;
    const auto skip = [&](std::string_view part) {
      const bool is_there = rest.starts_with(part);
      if (is_there) rest.remove_prefix(part.size());
      return is_there;
    };
    if (!skip("{%-") && !skip("{%+") && !skip("{%")) return std::nullopt;
    rest = strip_space(rest, Sides::kLeft);
    if (!skip(name)) return std::nullopt;
    rest = strip_space(rest, Sides::kLeft);
    if (!skip("-%}") && !skip("+%}") && !skip("%}")) return std::nullopt;
    return text.size() - rest.size();
  }

  // Reads up to the tag at `size`, less the whitespace that the tag removes.
  void read_text(size_t size) {
    const bool starts_line = rest_.data() == source_.data() || rest_.data()[-1] == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip_space(text, Sides::kRight);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const size_t line = text.rfind('\n') + 1;
      if ((line > 0 || starts_line) && strip_space(text.substr(line), Sides::kLeft).empty()) {
        text = text.substr(0, line);
      }
    }
    if (!text.empty()) add(Kind::kText, text);
  }

  // Takes the last `size` bytes of a tag, and the whitespace after it that the tag removes.
  void end_tag(size_t size, bool trims_newline) {
    const char sign = size >= 3 ? peek(size - 3) : '\0';
    take(size);
    if (sign == '-') {
      skip_space();
    } else if (trims_newline && sign != '+' && peek(0) == '\n') {
      take(1);
    }
  }

  void start_tag() { take(peek(2) == '-' || peek(2) == '+' ? 3 : 2); }

  void read_comment() {
    start_tag();
    const size_t end = rest_.find("#}");
    if (end == kNowhere) fail("a comment is not closed");
    end_tag(end + 2, /*trims_newline=*/true);
  }

  void read_raw(size_t tag_size) {
    end_tag(tag_size, /*trims_newline=*/false);
    for (size_t tag = 0; (tag = rest_.find("{%", tag)) != kNowhere; ++tag) {
      if (const auto size = measure_tag(rest_.substr(tag), "endraw")) {
        read_text(tag);
        return end_tag(*size, /*trims_newline=*/true);
      }
    }
    fail("a raw block is not closed");
  }

  void read_tag() {
    const bool is_block = peek(1) == '%';
    const std::string_view closer = is_block ? "%}" : "}}";
    add(is_block ? Kind::kBlockBegin : Kind::kPrintBegin, rest_.substr(0, 2));
    start_tag();
    for (int open_braces = 0;;) {
      skip_space();
      if (rest_.empty()) fail("a tag is not closed");
      const size_t sign_size = peek(0) == '-' || (is_block && peek(0) == '+') ? 1 : 0;
      if (open_braces <= 0 && rest_.substr(sign_size).starts_with(closer)) {
        add(Kind::kTagEnd, closer);
        return end_tag(sign_size + 2, /*trims_newline=*/is_block);
      }
      if (peek(0) == '{') ++open_braces;
      if (peek(0) == '}') --open_braces;
      read_token();
    }
  }

  void read_token() {
    if (peek(0) == '"' || peek(0) == '\'') return read_string();
    if (is_digit(peek(0))) return read_number();
    size_t size = 0;
    while (is_name_letter(peek(size))) ++size;
    if (size != 0) return add(Kind::kName, take(size));
    for (const std::string_view pair : {"==", "!=", "<=", ">=", "//", "**"}) {
      if (rest_.starts_with(pair)) return add(Kind::kSymbol, take(2));
    }
    add(Kind::kSymbol, take(first_character(rest_).size));
  }

  void read_number() {
    size_t size = 0;
    const auto skip_digits = [&] {
      while (is_digit(peek(size)) || (peek(size) == '_' && is_digit(peek(size + 1)))) ++size;
    };
    skip_digits();
    if (rest_.data()[-1] != '.') {  // rows.0.1 is two indices
      if (peek(size) == '.' && is_digit(peek(size + 1))) {
        ++size;
        skip_digits();
      }
      const size_t exponent = size + (peek(size + 1) == '+' || peek(size + 1) == '-' ? 2 : 1);
      if ((peek(size) == 'e' || peek(size) == 'E') && is_digit(peek(exponent))) {
        size = exponent;
        skip_digits();
      }
    }
    add(Kind::kNumber, take(size));
    std::erase(tokens_.back().text, '_');
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (peek(0) != quote) {
      if (rest_.empty()) fail("a string is not closed");
      const char letter = take(1)[0];
      if (letter == '\\') {
        read_escape(text);
      } else {
        text += letter;
      }
    }
    take(1);
    add(Kind::kString, text);
  }

  // Python's escapes, from after the backslash.
  void read_escape(std::string& text) {
    const char letter = peek(0);
    uint32_t code = 0;
    if (const size_t simple = std::string_view("abfnrtv\\'\"").find(letter); simple != kNowhere) {
      text += "\a\b\f\n\r\t\v\\'\""[simple];
      take(1);
    } else if (letter == '\n') {
      take(1);
    } else if (letter >= '0' && letter <= '7') {
      const std::string_view digits = rest_.substr(0, 3);
      take(std::from_chars(digits.begin(), digits.end(), code, 8).ptr - digits.begin());
      append_character(text, code);
    } else if (const size_t size = letter == 'x' ? 2 : letter == 'u' ? 4 : letter == 'U' ? 8 : 0; size != 0) {
      const std::string_view digits = take(size + 1).substr(1);
      if (std::from_chars(digits.begin(), digits.end(), code, 16).ptr - digits.begin() !=
              static_cast<ptrdiff_t>(size) ||
          code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
        fail("an escape does not name a character");
      }
      append_character(text, code);
    } else {
      text += '\\';
    }
  }

  const std::string source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  if (const size_t offset = find_invalid_utf8(source); offset != kNowhere) {
    throw Error("it is not valid UTF-8 at byte {}", offset);
  }
  return Lexer(source).run();
}

}  // namespace qwick::jinja
