#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace qwick::jinja {

struct Token {
  enum class Kind { kText, kPrintBegin, kBlockBegin, kTagEnd, kName, kString, kNumber, kSymbol, kEnd };
  Kind kind;
  std::string text;  // a string's is decoded
  int line;
};

// Applies whitespace control as Jinja2 does with trim_blocks and lstrip_blocks. The last token is kEnd.
std::vector<Token> tokenize(std::string_view source);

}  // namespace qwick::jinja
