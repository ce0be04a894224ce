#pragma once

// What the readers of tool calls share.

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace qwick {

constexpr std::string_view kCallOpener = "<tool_call>";
constexpr std::string_view kCallCloser = "</tool_call>";
constexpr std::string_view kFunctionOpener = "<function=";
constexpr std::string_view kFunctionCloser = "</function>";
constexpr std::string_view kParameterOpener = "<parameter=";
constexpr std::string_view kParameterCloser = "</parameter>";
constexpr std::string_view kBlanks = " \t\n\v\f\r";

// Each byte of generated text is in one kText or kMarkup piece. The other kinds are as in a ReplyEvent.
struct Piece {
  enum class Kind { kText, kMarkup, kCallStart, kArguments, kCallEnd, kCallDropped };
  Kind kind;
  std::string text;
};

inline void add_piece(std::vector<Piece>& pieces, Piece::Kind kind, std::string_view text) {
  if (text.empty()) return;
  if (pieces.empty() || pieces.back().kind != kind) pieces.push_back({kind, ""});
  pieces.back().text += text;
}

enum class CallStatus { kOpen, kEnded, kBroken };

inline bool is_blank(std::string_view text) { return text.find_first_not_of(kBlanks) == text.npos; }

inline std::string_view take(std::string_view& rest, size_t size) {
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(taken.size());
  return taken;
}

inline std::string_view take_blanks(std::string_view& rest) {
  return take(rest, rest.find_first_not_of(kBlanks));
}

inline bool take_tag(std::string_view& rest, std::string_view tag) {
  return rest.starts_with(tag) && !take(rest, tag.size()).empty();
}

// Whether more text could make `rest` start with `tag`.
inline bool may_become(std::string_view rest, std::string_view tag) {
  return rest.size() < tag.size() && tag.starts_with(rest);
}

// The size of the longest end of `text` that more text could make into `tag`.
inline size_t measure_partial_tag(std::string_view text, std::string_view tag) {
  size_t size = std::min(text.size(), tag.size() - 1);
  while (!text.ends_with(tag.substr(0, size))) --size;
  return size;
}

}  // namespace qwick
