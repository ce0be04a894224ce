// The methods of strings and dictionaries. Those that change a value are absent, as in Jinja2's sandbox.

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

// `part` lies in `text`.
Text slice_at(const Text& text, std::string_view part) {
  const size_t begin = part.data() - text.view().data();
  return text.slice(begin, begin + part.size());
}

// A count that is negative or absent means no limit.
size_t read_limit(const Arguments& arguments, size_t position, std::string_view name) {
  const Value limit = arguments.get(position, name);
  return limit.is<None>() || limit.as_integer() < 0 ? SIZE_MAX : limit.as_integer();
}

const Text& read_only_text(const Arguments& arguments) {
  if (arguments.positional.size() > 1) throw Error("a search within bounds is not supported");
  return arguments.require(0, "text").as_text();
}

template <Sides kSides>
Value strip(const Text& text, const Arguments& arguments, Budget& budget) {
  const Value characters = arguments.get(0, "chars");
  if (characters.is<None>()) return slice_at(text, strip_space(text.view(), kSides));
  const std::string_view set = characters.as_text().view();
  const auto is_in_set = [&](std::string_view character) {
    budget.spend(set.size());
    return set.find(character) != kNowhere;
  };
  std::string_view rest = text.view();
  while (kSides != Sides::kRight && !rest.empty() && is_in_set(rest.substr(0, first_character(rest).size))) {
    rest.remove_prefix(first_character(rest).size);
  }
  while (kSides != Sides::kLeft && !rest.empty() &&
         is_in_set(rest.substr(rest.size() - last_character(rest).size))) {
    rest.remove_suffix(last_character(rest).size);
  }
  return slice_at(text, rest);
}

// The bytes of the first word, or of the last.
size_t measure_word(std::string_view text, bool is_from_end) {
  size_t size = 0;
  while (size < text.size()) {
    const Character character =
        is_from_end ? last_character(text.substr(0, text.size() - size)) : first_character(text.substr(size));
    if (is_space(character.code)) break;
    size += character.size;
  }
  return size;
}

size_t find_last(std::string_view text, std::string_view needle, Budget& budget) {
  for (size_t end = text.size() + 1; end-- > needle.size();) {
    budget.spend(1 + needle.size() / 16);
    if (text.substr(0, end).ends_with(needle)) return end - needle.size();
  }
  return kNowhere;
}

// With no separator, runs of whitespace separate.
std::vector<Value> split_text(const Text& text, const Value& separator, size_t limit, bool is_from_end,
                              Budget& budget) {
  const bool is_by_space = separator.is<None>();
  const std::string_view needle = is_by_space ? "" : separator.as_text().view();
  if (!is_by_space && needle.empty()) throw Error("cannot split at an empty separator");
  std::vector<Value> parts;
  std::string_view rest = text.view();
  for (bool is_last = false; !is_last;) {
    budget.step();
    size_t size = rest.size();
    if (is_by_space) {
      rest = strip_space(rest, is_from_end ? Sides::kRight : Sides::kLeft);
      if (rest.empty()) break;
      size = parts.size() < limit ? measure_word(rest, is_from_end) : rest.size();
    } else if (parts.size() < limit) {
      const size_t found = is_from_end ? find_last(rest, needle, budget) : find_text(rest, needle);
      if (found != kNowhere) size = is_from_end ? rest.size() - found - needle.size() : found;
    }
    parts.emplace_back(slice_at(text, rest.substr(is_from_end ? rest.size() - size : 0, size)));
    is_last = size == rest.size();
    if (!is_last)
      rest = rest.substr(is_from_end ? 0 : size + needle.size(), rest.size() - size - needle.size());
  }
  if (is_from_end) std::ranges::reverse(parts);
  return parts;
}

template <bool kIsFromEnd>
Value split(const Text& text, const Arguments& arguments, Budget& budget) {
  return Value::list(
      split_text(text, arguments.get(0, "sep"), read_limit(arguments, 1, "maxsplit"), kIsFromEnd, budget));
}

Value split_lines(const Text& text, const Arguments& arguments, Budget& budget) {
  const bool keeps_ends = arguments.get(0, "keepends").is_true();
  const std::string_view view = text.view();
  std::vector<Value> lines;
  size_t begin = 0;
  for (size_t offset = 0, next = 0; offset < view.size(); offset = next) {
    const auto [code, size] = first_character(view.substr(offset));
    next = offset + (view.substr(offset).starts_with("\r\n") ? 2 : size);
    if (std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(code) == kNowhere) continue;
    budget.step();
    lines.emplace_back(text.slice(begin, keeps_ends ? next : offset));
    begin = next;
  }
  if (begin < view.size()) lines.emplace_back(text.slice(begin));
  return Value::list(std::move(lines));
}

Text join_texts(const Text& separator, const std::vector<Value>& parts, Budget& budget) {
  TextBuilder out(budget);
  for (const Value& part : parts) {
    if (&part != parts.data()) out.append(separator);
    out.append(part.as_text());
  }
  return out.finish();
}

Value join(const Text& separator, const Arguments& arguments, Budget& budget) {
  return join_texts(separator, iterate(arguments.require(0, "iterable"), budget)->items, budget);
}

Value replace(const Text& text, const Arguments& arguments, Budget& budget) {
  const auto parts = split_text(text, arguments.require(0, "old").as_text(),
                                read_limit(arguments, 2, "count"), false, budget);
  return join_texts(arguments.require(1, "new").as_text(), parts, budget);
}

Value count(const Text& text, const Arguments& arguments, Budget& budget) {
  return static_cast<int64_t>(split_text(text, read_only_text(arguments), SIZE_MAX, false, budget).size() -
                              1);
}

template <bool kIsFromEnd>
Value find(const Text& text, const Arguments& arguments, Budget& budget) {
  const std::string_view needle = read_only_text(arguments).view();
  const size_t found = kIsFromEnd ? find_last(text.view(), needle, budget) : find_text(text.view(), needle);
  return found == kNowhere ? int64_t{-1}
                           : static_cast<int64_t>(count_characters(text.view().substr(0, found)));
}

template <bool kIsAtEnd>
Value has_affix(const Text& text, const Arguments& arguments, Budget& budget) {
  const auto matches = [&](const Value& choice) {
    const std::string_view affix = choice.as_text().view();
    budget.spend(affix.size() + 1);
    return kIsAtEnd ? text.view().ends_with(affix) : text.view().starts_with(affix);
  };
  const List* choices = arguments.require(0, "text").get_list();
  return choices != nullptr ? std::ranges::any_of(choices->items, matches)
                            : matches(read_only_text(arguments));
}

template <bool kIsAtEnd>
Value remove_affix(const Text& text, const Arguments& arguments, Budget& budget) {
  const size_t size =
      has_affix<kIsAtEnd>(text, arguments, budget).is_true() ? read_only_text(arguments).size() : 0;
  return kIsAtEnd ? text.slice(0, text.size() - size) : text.slice(size);
}

enum class Case { kLower, kUpper, kCapitalized, kTitle };

// One character for one: a few letters, such as ß, differ from Python's, which may give two.
template <Case kCase>
Value change_case(const Text& text, const Arguments&, Budget& budget) {
  std::string result;
  bool follows_letter = false;
  for (std::string_view rest = text.view(); !rest.empty(); rest.remove_prefix(first_character(rest).size)) {
    const auto code = static_cast<utf8proc_int32_t>(first_character(rest).code);
    const bool is_upper = kCase == Case::kUpper || (kCase == Case::kCapitalized && result.empty()) ||
                          (kCase == Case::kTitle && !follows_letter);
    append_character(result, is_upper ? utf8proc_toupper(code) : utf8proc_tolower(code));
    follows_letter = utf8proc_toupper(code) != utf8proc_tolower(code);
  }
  TextBuilder out(budget);
  out.append(result, text.has_mark());
  return out.finish();
}

// Fields are {}, {0} or {name}, with no conversion or specification.
Value format(const Text& pattern, const Arguments& arguments, Budget& budget) {
  const std::string_view view = pattern.view();
  TextBuilder out(budget);
  size_t done = 0;
  size_t next_position = 0;
  for (size_t brace = 0; (brace = view.find_first_of("{}", done)) != kNowhere;) {
    const bool is_doubled = brace + 1 < view.size() && view[brace + 1] == view[brace];
    out.append(pattern.slice(done, brace + (is_doubled ? 1 : 0)));
    const size_t end = is_doubled ? brace + 1 : view.find('}', brace);
    if (end == kNowhere || end == brace) throw Error("a format string has an unmatched brace");
    done = end + 1;
    if (is_doubled) continue;
    const std::string_view field = view.substr(brace + 1, end - brace - 1);
    size_t position = field.empty() ? next_position++ : SIZE_MAX;
    const bool is_number = std::from_chars(field.begin(), field.end(), position).ptr == field.end();
    budget.step(arguments.named.size());
    out.append(to_text(arguments.require(is_number ? position : SIZE_MAX, field), budget));
  }
  out.append(pattern.slice(done));
  return out.finish();
}

using TextMethod = Value (*)(const Text&, const Arguments&, Budget&);

TextMethod find_text_method(std::string_view name) {
  static const std::unordered_map<std::string_view, TextMethod> kMethods = {
      {"capitalize", change_case<Case::kCapitalized>},
      {"count", count},
      {"endswith", has_affix<true>},
      {"find", find<false>},
      {"format", format},
      {"join", join},
      {"lower", change_case<Case::kLower>},
      {"lstrip", strip<Sides::kLeft>},
      {"removeprefix", remove_affix<false>},
      {"removesuffix", remove_affix<true>},
      {"replace", replace},
      {"rfind", find<true>},
      {"rsplit", split<true>},
      {"rstrip", strip<Sides::kRight>},
      {"split", split<false>},
      {"splitlines", split_lines},
      {"startswith", has_affix<false>},
      {"strip", strip<Sides::kBoth>},
      {"title", change_case<Case::kTitle>},
      {"upper", change_case<Case::kUpper>},
  };
  const auto found = kMethods.find(name);
  return found == kMethods.end() ? nullptr : found->second;
}

}  // namespace

bool has_method(const Value& object, std::string_view name) {
  if (object.is<Text>()) return find_text_method(name) != nullptr;
  return object.get_dict() != nullptr &&
         (name == "get" || name == "items" || name == "keys" || name == "values");
}

Value call_method(std::string_view name, const Value& object, const Arguments& arguments, Budget& budget) {
  if (!has_method(object, name)) throw Error("cannot call '{}' on {}", name, object.describe());
  if (const Text* text = object.get<Text>()) {
    budget.spend(text->size());
    return find_text_method(name)(*text, arguments, budget);
  }
  const Dict& dict = *object.get_dict();
  if (name == "items") return items_of(dict, budget);
  if (name == "keys") return iterate(object, budget);
  if (name == "get") {
    const Value* value = dict.find_key(arguments.require(0, "key"), budget);
    return value != nullptr ? *value : arguments.get(1, "default");
  }
  budget.step(dict.entries().size());
  std::vector<Value> values;
  for (const Dict::Entry& entry : dict.entries()) values.push_back(entry.value);
  return Value::list(std::move(values));
}

Value format_with_percent(const Text& pattern, const Value& values, Budget& budget) {
  const List* tuple = values.get_list();
  const std::vector<Value> single = {values};
  const std::vector<Value>& items = tuple != nullptr && tuple->is_tuple ? tuple->items : single;
  const std::string_view view = pattern.view();
  TextBuilder out(budget);
  size_t done = 0;
  size_t used = 0;
  for (size_t percent = 0; (percent = view.find('%', done)) != kNowhere; done = percent + 2) {
    const std::string_view field = view.substr(percent, 2);
    out.append(pattern.slice(done, percent + (field == "%%" ? 1 : 0)));
    if (field == "%%") continue;
    if (field != "%s" && field != "%d") throw Error("only %s, %d and %% are supported in a format string");
    if (used == items.size()) throw Error("a format string has too few values");
    out.append(to_text(field == "%d" ? items[used].as_integer() : items[used], budget));
    ++used;
  }
  if (used != items.size()) throw Error("a format string has too many values");
  out.append(pattern.slice(done));
  return out.finish();
}

}  // namespace qwick::jinja
