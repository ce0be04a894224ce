#pragma once

// Writes the formats that xgrammar's structural tags are made of, each as JSON text.

#include <fmt/format.h>

#include <string>
#include <vector>

#include "base/error.h"
#include "chat/json_schema.h"
#include "chat/schema_pattern.h"
#include "chat/simple_schema.h"

namespace qwick::tag {

// Between two tokens of JSON: a newline, and eight levels of indentation.
constexpr int kMaxWhitespace = 33;

// Formats that follow one another, or of which one is chosen.
class List {
 public:
  List() = default;
  List(std::initializer_list<std::string> formats) {
    for (const std::string& format : formats) add(format);
  }

  void add(const std::string& format) {
    if (text_.size() + format.size() > kMaxGrammarBytes)
      throw InvalidRequest("the schemas make a grammar of over {} MiB", kMaxGrammarBytes >> 20);
    text_.append(size_++ == 0 ? "" : ",").append(format);
  }

  int size() const { return size_; }
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  int size_ = 0;
};

inline std::string combine(std::string_view type, const List& list) {
  return list.size() == 1 ? list.text()
                          : fmt::format(R"({{"type":"{}","elements":[{}]}})", type, list.text());
}

inline std::string sequence(const List& list) { return combine("sequence", list); }
inline std::string either(const List& list) { return combine("or", list); }

inline std::string literal(std::string_view text) {
  return fmt::format(R"({{"type":"const_string","value":{}}})", quote_json(text));
}

// In EBNF, or else in Lark.
inline std::string grammar(std::string_view text) {
  return fmt::format(R"({{"type":"grammar","syntax":"{}","grammar":{}}})",
                     text.find("::=") != text.npos ? "ebnf" : "lark", quote_json(text));
}

// As one automaton, since masks are slow wherever a token can run from one of xgrammar's rules into the next.
inline std::string automaton(const std::string& pattern, std::optional<int64_t> max_characters = {}) {
  return grammar(fmt::format("root ::= text\ntext{} ::= Regex({})",
                             max_characters ? fmt::format("[max_chars={}]", *max_characters) : "",
                             quote_json(pattern)));
}

inline std::string regex(std::string_view pattern) {
  if (const BoundedPattern bounded = bound_pattern(pattern); bounded.max_characters)
    return automaton(bounded.pattern, bounded.max_characters);
  return fmt::format(R"({{"type":"regex","pattern":{}}})", quote_json(pattern));
}

// With -1 there is no most.
inline std::string repeat(const std::string& format, int least, int most) {
  return fmt::format(R"({{"type":"repeat","min":{},"max":{},"content":{}}})", least, most, format);
}

inline std::string json(const jinja::Value& simple_schema) {
  return fmt::format(R"({{"type":"json_schema","max_whitespace_cnt":{},"json_schema":{}}})", kMaxWhitespace,
                     to_json_text(simple_schema));
}

// `excluded` holds quoted strings.
inline std::string text_without(const List& excluded, std::optional<int64_t> max_characters = {}) {
  return fmt::format(R"({{"type":"any_text","excludes":[{}]{}}})", excluded.text(),
                     max_characters ? fmt::format(R"(,"max_chars":{})", *max_characters) : "");
}

// A rule for `text_with`: wherever the trigger occurs, the format follows.
inline std::string rule(std::string_view trigger, const std::string& format) {
  return fmt::format("[{},{}]", quote_json(trigger), format);
}

inline std::string text_with(const List& rules) {
  return fmt::format(R"({{"type":"dispatch","rules":[{}]}})", rules.text());
}

}  // namespace qwick::tag
