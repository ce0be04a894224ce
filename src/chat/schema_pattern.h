#pragma once

// The `pattern` of a JSON Schema, rewritten into a regular expression that xgrammar follows rightly.

#include <string>
#include <string_view>

namespace qwick {

// False if it has a lookaround, a backreference, a word boundary or a Unicode property. xgrammar refuses
// most of those, but passes over a lookahead in silence.
bool can_enforce_pattern(std::string_view pattern);

// A grammar matches the whole string, so each branch of a pattern gets a wildcard where it has no anchor.
std::string open_pattern(std::string_view pattern);

// Takes `excluded`, the inside of a character class, out of each wildcard and negated class.
std::string narrow_pattern(std::string_view pattern, std::string_view excluded);

// For the text between JSON's quotes. A character that needs an escape is written with one where it is the
// only choice, and is otherwise left out of its class.
std::string quote_pattern(std::string_view pattern);

}  // namespace qwick
