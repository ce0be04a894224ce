#pragma once

// The `pattern` of a JSON Schema, rewritten into a regular expression that xgrammar follows rightly.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace qwick {

// False if it has a lookaround, a backreference, a word boundary or a Unicode property. xgrammar refuses
// most of those, but passes over a lookahead in silence.
bool can_enforce_pattern(std::string_view pattern);

// A grammar matches the whole string, so each branch of a pattern gets a wildcard where it has no anchor.
std::string open_pattern(std::string_view pattern);

struct BoundedPattern {
  std::string pattern;
  std::optional<int64_t> max_characters;
};

// xgrammar's masks take a tenth of a second inside a long repeat such as .{0,500}. Where one ends a pattern
// whose other parts have a fixed length, this gives the same as an endless repeat and a limit on the whole.
BoundedPattern bound_pattern(std::string_view pattern);

// Takes `excluded`, the inside of a character class, out of each wildcard and negated class.
std::string narrow_pattern(std::string_view pattern, std::string_view excluded);

// For the text between JSON's quotes. A character that needs an escape is written with one where it is the
// only choice, and is otherwise left out of its class.
std::string quote_pattern(std::string_view pattern);

}  // namespace qwick
