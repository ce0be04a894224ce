#include "chat/schema_pattern.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <vector>

#include "chat/json_schema.h"
#include "chat/markup.h"
#include "text/unicode.h"

namespace qwick {
namespace {

// xgrammar reads every hexadecimal digit after \x, so one must not end a text that others follow.
constexpr std::string_view kNeedEscapes = R"(\x00-\x1f"\\)";
constexpr int kNotAscii = 0x80;

// One character, or one escape.
std::string_view take_symbol(std::string_view& rest) {
  if (rest.size() < 2 || rest[0] != '\\') return take(rest, first_character(rest).size);
  if (rest.starts_with("\\u{")) return take(rest, std::min(rest.find('}'), rest.size()) + 1);
  size_t size = 1 + first_character(rest.substr(1)).size;
  const size_t end = std::min<size_t>(rest.size(), rest[1] == 'x' ? 4 : rest[1] == 'u' ? 6 : 0);
  while (size < end && std::isxdigit(static_cast<unsigned char>(rest[size])) != 0) ++size;
  return take(rest, size);
}

// Each is a symbol or a whole class.
std::vector<std::string_view> split(std::string_view pattern) {
  std::vector<std::string_view> atoms;
  while (!pattern.empty()) {
    std::string_view rest = pattern;
    for (bool is_open = take_symbol(rest) == "["; is_open && !rest.empty();)
      is_open = take_symbol(rest) != "]";
    atoms.push_back(take(pattern, pattern.size() - rest.size()));
  }
  return atoms;
}

// What stands between the bars that are in no group.
std::vector<std::string_view> split_branches(std::string_view pattern) {
  std::vector<std::string_view> branches;
  const char* start = pattern.begin();
  int depth = 0;
  for (const std::string_view atom : split(pattern)) {
    depth += atom == "(" ? 1 : atom == ")" ? -1 : 0;
    if (atom != "|" || depth != 0) continue;
    branches.emplace_back(start, atom.begin());
    start = atom.end();
  }
  branches.emplace_back(start, pattern.end());
  return branches;
}

struct FinalRepeat {
  std::string_view before;  // the pattern up to the brace
  int least = 0;
  int most = 0;
};

// For a pattern that ends in {least,most}.
std::optional<FinalRepeat> find_final_repeat(std::string_view pattern) {
  const std::vector<std::string_view> atoms = split(pattern);
  const auto brace = std::ranges::find(atoms.rbegin(), atoms.rend(), "{");
  if (brace == atoms.rend()) return std::nullopt;
  FinalRepeat repeat{{pattern.begin(), brace->begin()}};
  std::string_view rest(brace->end(), pattern.end());
  const auto take_count = [&](int& count, std::string_view follower) {
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), count);
    rest = {end, rest.end()};
    return error == std::errc() && count >= 0 && take_tag(rest, follower);
  };
  if (!take_count(repeat.least, ",") || !take_count(repeat.most, "}")) return std::nullopt;
  return rest.empty() && repeat.least <= repeat.most ? std::optional(repeat) : std::nullopt;
}

// Before a wildcard, a repeat need match no more than its least. Any more would only make the grammar
// ambiguous.
std::string cut_final_repeat(std::string_view pattern) {
  const std::optional<FinalRepeat> repeat = find_final_repeat(pattern);
  return repeat ? fmt::format("{}{{{}}}", repeat->before, repeat->least) : std::string(pattern);
}

// Two \u escapes may be one character, and \c takes a letter with it.
bool is_one_character(std::string_view atom) {
  return atom.size() == 1 ? std::string_view("()|*+?{}^$").find(atom) == atom.npos
                          : !atom.starts_with("\\u") && atom != "\\c";
}

// kNotAscii also for a symbol that stands for several characters.
int ascii_code(std::string_view symbol) {
  if (symbol.size() == 1) return symbol[0];
  if (symbol[0] != '\\') return kNotAscii;
  if (const size_t index = std::string_view("tnvfr").find(symbol[1]); index != symbol.npos)
    return '\t' + static_cast<int>(index);
  if (std::ispunct(static_cast<unsigned char>(symbol[1])) != 0) return symbol[1];
  unsigned code = kNotAscii;
  std::from_chars(symbol.begin() + (symbol.starts_with("\\u{") ? 3 : 2), symbol.end(), code, 16);
  return static_cast<int>(std::min<unsigned>(code, kNotAscii));
}

bool needs_escape(int code) { return code < ' ' || code == '"' || code == '\\'; }

// xgrammar cuts every backslash out of an ASCII pattern's automaton, which leaves dead ends. The é, which is
// repeated no times, keeps it from that.
std::string match_escape(int code) {
  std::string escape;
  append_json_escaped(escape, std::string(1, static_cast<char>(code)));
  return fmt::format(R"((\{}é{{0}}))", code == '\\' ? R"(\\\)" : escape);
}

bool is_complement(std::string_view symbol) { return symbol == "\\S" || symbol == "\\W" || symbol == "\\D"; }

// Python counts the four separators as whitespace, and JavaScript does not.
std::string narrow_complement(std::string_view symbol, std::string_view excluded) {
  return fmt::format(R"([^{}\x1c-\x1f\{}])", excluded, static_cast<char>(std::tolower(symbol[1])));
}

// The members of the range that need no escape.
std::string narrow_range(int low, std::string_view high) {
  std::string members;
  for (const auto& [first, last] : {std::pair<int, int>{' ', '!'}, {'#', '['}, {']', kNotAscii}}) {
    const int from = std::max(low, first);
    const int to = std::min(ascii_code(high), last);
    if (from > to) continue;
    members += fmt::format("\\u{:04x}-", from);
    members += to == kNotAscii ? std::string(high) : fmt::format("\\u{:04x}", to);
  }
  return members;
}

// `rest` is the inside of a class that is not negated, and is not empty.
std::string quote_class(std::string_view rest) {
  std::vector<std::string> options;
  std::string members;
  int left_out = 0;
  while (!rest.empty()) {
    const std::string_view before = rest;
    const std::string_view low = take_symbol(rest);
    const bool is_set = is_complement(low) || low == "\\s" || low == "\\w" || low == "\\d";
    const std::string_view high = !is_set && rest.size() > 1 && take_tag(rest, "-") ? take_symbol(rest) : low;
    const std::string_view member = before.substr(0, before.size() - rest.size());
    if (is_complement(low)) {
      options.push_back(narrow_complement(low, kNeedEscapes));
    } else if (low == "\\s") {
      members += ' ';
    } else if (member == "^" && members.empty()) {
      options.emplace_back("\\^");  // there it would negate the class
    } else if (member == "-") {
      members += "\\-";
    } else if (const int code = ascii_code(low); needs_escape(code) || (code < '\\' && low != high)) {
      members += narrow_range(code, high);
      left_out = code;
    } else {
      members += member;
    }
  }
  if (!members.empty()) options.push_back("[" + members + "]");
  if (options.empty()) return match_escape(left_out);
  return options.size() == 1 ? options[0] : fmt::format("({})", fmt::join(options, "|"));
}

}  // namespace

bool can_enforce_pattern(std::string_view pattern) {
  for (const std::string_view atom : split(pattern)) {
    const std::string_view rest = pattern.substr(atom.data() - pattern.data());
    for (const std::string_view opener : {"(?=", "(?!", "(?<=", "(?<!"}) {
      if (rest.starts_with(opener)) return false;
    }
    const std::string_view refused = atom[0] == '[' ? "pP" : "pPbBk123456789";
    for (std::string_view symbols = atom; !symbols.empty();) {
      const std::string_view symbol = take_symbol(symbols);
      if (symbol.size() == 2 && symbol[0] == '\\' && refused.find(symbol[1]) != refused.npos) return false;
    }
  }
  return true;
}

std::string open_pattern(std::string_view pattern) {
  constexpr std::string_view kAnything = R"([\s\S]*)";
  const std::string_view flag = take_tag(pattern, "(?i)") ? "(?i)" : "";
  std::vector<std::string> opened;
  for (const std::string_view branch : split_branches(pattern)) {
    const std::vector<std::string_view> atoms = split(branch);
    const std::string_view before = std::ranges::count(atoms, "^") > 0 ? "" : kAnything;
    const std::string_view after = std::ranges::count(atoms, "$") > 0 || branch.empty() ? "" : kAnything;
    opened.push_back(before.empty() && after.empty() ? std::string(branch)
                     : branch.empty()
                         ? std::string(before)
                         : fmt::format("{}({}){}", before,
                                       after.empty() ? std::string(branch) : cut_final_repeat(branch),
                                       after));
  }
  return fmt::format("{}{}", flag, fmt::join(opened, "|"));
}

BoundedPattern bound_pattern(std::string_view pattern) {
  constexpr int kMostUnrolled = 128;  // xgrammar gives each of these a mask of its own
  std::string_view inner = pattern;
  take_tag(inner, "^");
  if (inner.ends_with("}$")) inner.remove_suffix(1);
  const std::optional<FinalRepeat> repeat = find_final_repeat(inner);
  if (!repeat || repeat->most <= kMostUnrolled) return {std::string(pattern)};
  const std::vector<std::string_view> atoms = split(repeat->before);
  const int64_t length = std::ssize(atoms) - 1 + repeat->most;
  if (atoms.empty() || length > INT32_MAX || !std::ranges::all_of(atoms, is_one_character))
    return {std::string(pattern)};
  return {fmt::format("{}{{{},}}", repeat->before, repeat->least), length};
}

std::string narrow_pattern(std::string_view pattern, std::string_view excluded) {
  std::string result;
  for (std::string_view atom : split(pattern)) {
    if (atom == R"([\s\S])") {
      result += fmt::format("[^{}]", excluded);
    } else if (is_complement(atom)) {
      result += narrow_complement(atom, excluded);
    } else if (atom == ".") {
      result += fmt::format("[^{}\\n\\r]", excluded);
    } else if (take_tag(atom, "[^")) {
      result += fmt::format("[^{}{}{}", excluded, atom.starts_with('-') ? "\\" : "", atom);
    } else {
      result += atom;
    }
  }
  return result;
}

std::string quote_pattern(std::string_view pattern) {
  const std::string narrow = narrow_pattern(pattern, kNeedEscapes);
  std::string result;
  for (const std::string_view atom : split(narrow)) {
    if (atom.size() > 2 && atom[0] == '[' && atom[1] != '^' && atom.back() == ']') {
      result += quote_class(atom.substr(1, atom.size() - 2));
    } else if (atom == "\\s") {
      result += ' ';
    } else if (atom != "\\" && needs_escape(ascii_code(atom))) {
      result += match_escape(ascii_code(atom));
    } else {
      result += atom;
    }
  }
  return result;
}

}  // namespace qwick
