// Where a filter of Jinja2's gives a generator, ours gives a list.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace qwick::jinja {
namespace {

struct Call {
  std::string_view name;
  const Value& value;
  const Arguments& arguments;
  Budget& budget;

  Text text() const { return to_text(value, budget); }
  bool flag(size_t position, std::string_view key) const { return arguments.get(position, key).is_true(); }

  std::vector<Value> items() const {
    const auto list = iterate(value, budget);
    budget.step(list->items.size());
    return list->items;
  }

  // What is left for another filter or test, once this one has taken its own.
  Arguments arguments_after(size_t count) const {
    const auto& given = arguments.positional;
    return {{given.begin() + static_cast<ptrdiff_t>(std::min(count, given.size())), given.end()},
            arguments.named};
  }
};

// Follows a path such as "function.name". None leads to the item itself.
Value follow(Value item, const Value& path, Budget& budget) {
  if (path.is<None>()) return item;
  if (!path.is<Text>()) return get_item(item, path, budget);
  const Value steps = call_method("split", path, {{Text::trusted(".")}}, budget);
  for (const Value& step : steps.get_list()->items) {
    const std::string_view name = step.as_text().view();
    int64_t index = 0;
    const bool is_index = !name.empty() && std::from_chars(name.begin(), name.end(), index).ptr == name.end();
    item = get_item(item, is_index ? index : step, budget);
  }
  return item;
}

Value sort_key(const Value& item, const Value& path, bool is_case_sensitive, Budget& budget) {
  Value key = follow(item, path, budget);
  return key.is<Text>() && !is_case_sensitive ? call_method("lower", key, {}, budget) : key;
}

std::vector<Value> sorted(const std::vector<Value>& items, const Value& path, bool is_case_sensitive,
                          bool is_reversed, Budget& budget) {
  // A tree stays within its bounds even if the keys have no consistent order, as with NaN.
  const auto precedes = [&](const Value& left, const Value& right) {
    return is_reversed ? is_less(right, left, budget) : is_less(left, right, budget);
  };
  std::multimap<Value, Value, decltype(precedes)> tree(precedes);
  for (const Value& item : items) tree.emplace(sort_key(item, path, is_case_sensitive, budget), item);
  std::vector<Value> result;
  result.reserve(items.size());
  for (const auto& [key, item] : tree) result.push_back(item);
  return result;
}

Value sort(const Call& call) {
  return Value::list(sorted(call.items(), call.arguments.get(2, "attribute"), call.flag(1, "case_sensitive"),
                            call.flag(0, "reverse"), call.budget));
}

Value items(const Call& call) {
  if (call.value.is<Undefined>()) return Value::list({});
  return call_method("items", call.value, {}, call.budget);
}

Value sort_dict(const Call& call) {
  const int64_t part = is_equal(call.arguments.get(1, "by"), Text::trusted("value"), call.budget) ? 1 : 0;
  return Value::list(sorted(call_method("items", call.value, {}, call.budget).get_list()->items, part,
                            call.flag(0, "case_sensitive"), call.flag(2, "reverse"), call.budget));
}

Value extreme(const Call& call) {
  const auto ordered = sorted(call.items(), call.arguments.get(1, "attribute"),
                              call.flag(0, "case_sensitive"), call.name == "max", call.budget);
  return ordered.empty() ? Value() : ordered.front();
}

Value unique(const Call& call) {
  std::set<std::pair<bool, std::string>> seen;
  std::vector<Value> kept;
  for (const Value& item : call.items()) {
    const Value key =
        sort_key(item, call.arguments.get(1, "attribute"), call.flag(0, "case_sensitive"), call.budget);
    const Text printed = to_text(key, call.budget);
    call.budget.spend(printed.size());
    if (seen.emplace(key.is<Text>(), printed.view()).second) kept.push_back(item);
  }
  return Value::list(std::move(kept));
}

// select, reject, selectattr and rejectattr.
Value select(const Call& call) {
  const size_t test_position = call.name.ends_with("attr") ? 1 : 0;
  const Value path = test_position == 1 ? call.arguments.require(0, "attribute") : None();
  const Value* test = call.arguments.find(test_position, "");
  const Arguments rest = call.arguments_after(test_position + 1);
  std::vector<Value> kept;
  for (const Value& item : call.value.is_true() ? call.items() : std::vector<Value>()) {
    const Value subject = follow(item, path, call.budget);
    const bool passes =
        test != nullptr ? apply_test(test->as_text().view(), subject, rest, call.budget) : subject.is_true();
    if (passes == call.name.starts_with("select")) kept.push_back(item);
  }
  return Value::list(std::move(kept));
}

Value map(const Call& call) {
  std::vector<Value> items = call.value.is_true() ? call.items() : std::vector<Value>();
  const Arguments rest = call.arguments_after(1);
  for (Value& item : items) {
    if (call.arguments.positional.empty()) {
      item = follow(item, call.arguments.require(0, "attribute"), call.budget);
      if (const Value fallback = rest.get(0, "default"); item.is<Undefined>() && !fallback.is<None>()) {
        item = fallback;
      }
    } else {
      const std::string filter(call.arguments.positional[0].as_text().view());
      if (filter == "map") throw Error("map cannot apply map");
      call.budget.step(rest.positional.size() + rest.named.size());
      item = apply_filter(filter, item, rest, call.budget);
    }
  }
  return Value::list(std::move(items));
}

Value join(const Call& call) {
  std::vector<Value> parts = call.items();
  for (Value& part : parts) {
    part = to_text(follow(part, call.arguments.get(1, "attribute"), call.budget), call.budget);
  }
  const Text separator = to_text(call.arguments.get(0, "d", Undefined()), call.budget);
  return call_method("join", separator, {{Value::list(std::move(parts))}}, call.budget);
}

Value sum(const Call& call) {
  Value total = call.arguments.get(1, "start", int64_t{0});
  for (const Value& item : call.items()) {
    total = apply(Operator::kAdd, total, follow(item, call.arguments.get(0, "attribute"), call.budget),
                  call.budget);
  }
  return total;
}

Value end_item(const Call& call) {
  return get_item(iterate(call.value, call.budget), int64_t{call.name == "first" ? 0 : -1}, call.budget);
}

Value reverse(const Call& call) {
  const Value sequence = call.value.is<Text>() ? call.value : iterate(call.value, call.budget);
  return get_slice(sequence, None(), None(), int64_t{-1}, call.budget);
}

Value length(const Call& call) {
  if (const Text* text = call.value.get<Text>()) {
    call.budget.spend(text->size());
    return static_cast<int64_t>(count_characters(text->view()));
  }
  if (const Dict* dict = call.value.get_dict()) return int64_t{std::ssize(dict->entries())};
  if (!is_iterable(call.value)) throw Error("{} has no length", call.value.describe());
  return int64_t{std::ssize(iterate(call.value, call.budget)->items)};
}

Value with_default(const Call& call) {
  const bool is_missing = call.value.is<Undefined>() || (call.flag(1, "boolean") && !call.value.is_true());
  return is_missing ? call.arguments.get(0, "default_value", Text::trusted("")) : call.value;
}

// Reads a number from a string, if all of it is one.
template <typename Number>
std::optional<Number> parse_number(const Call& call) {
  if (call.value.is<Undefined>()) throw Error("cannot make a number of {}", call.value.describe());
  if (!call.value.is<Text>()) return std::nullopt;
  call.budget.spend(call.value.as_text().size());
  std::string_view digits = strip_space(call.value.as_text().view(), Sides::kBoth);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  return error == std::errc() && end == digits.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> read_float(const Call& call) {
  return call.value.get_number() ? call.value.get_number() : parse_number<double>(call);
}

Value to_float(const Call& call) {
  const auto number = read_float(call);
  return number ? *number : call.arguments.get(0, "default", 0.0);
}

Value to_integer(const Call& call) {
  if (call.value.is<LongInteger>()) return call.value;
  if (call.value.get_integer()) return call.value.as_integer();
  if (const auto integer = parse_number<int64_t>(call)) return *integer;
  const auto number = read_float(call);
  return number && std::abs(*number) < 0x1p63 ? static_cast<int64_t>(*number)
                                              : call.arguments.get(0, "default", int64_t{0});
}

Value absolute(const Call& call) {
  const int64_t sign = is_less(call.value, int64_t{0}, call.budget) ? -1 : 1;
  return apply(Operator::kMultiply, call.value, sign, call.budget);
}

// The filters that are a string's method of the same name, but for trim.
Value forward_to_method(const Call& call) {
  return call_method(call.name == "trim" ? "strip" : call.name, call.text(), call.arguments, call.budget);
}

Value replace(const Call& call) {
  const Arguments texts = {{to_text(call.arguments.require(0, "old"), call.budget),
                            to_text(call.arguments.require(1, "new"), call.budget),
                            call.arguments.get(2, "count")}};
  return call_method("replace", call.text(), texts, call.budget);
}

Value escape(const Call& call) {
  Value text = call.text();
  for (const auto& [from, to] : {std::pair("&", "&amp;"), std::pair("<", "&lt;"), std::pair(">", "&gt;"),
                                 std::pair("'", "&#39;"), std::pair("\"", "&#34;")}) {
    text = call_method("replace", text, {{Text::trusted(from), Text::trusted(to)}}, call.budget);
  }
  return text;
}

Value format(const Call& call) {
  return format_with_percent(call.text(), Value::list(call.arguments.positional, /*is_tuple=*/true),
                             call.budget);
}

// A string stands for itself, and a number for that many spaces.
Text to_indentation(const Value& width, Budget& budget) {
  return (width.is<Text>() ? width : apply(Operator::kMultiply, Text::trusted(" "), width, budget)).as_text();
}

Value indent(const Call& call) {
  const Text indentation = to_indentation(call.arguments.get(0, "width", int64_t{4}), call.budget);
  const Text ended = Text::concatenate(call.value.as_text(), Text::trusted("\n"), call.budget);
  const Value lines = call_method("splitlines", ended, {}, call.budget);
  TextBuilder out(call.budget);
  bool is_first = true;
  for (const Value& line : lines.get_list()->items) {
    if (!is_first) out.append("\n");
    if (is_first ? call.flag(1, "first") : line.is_true() || call.flag(2, "blank")) out.append(indentation);
    out.append(line.as_text());
    is_first = false;
  }
  return out.finish();
}

// transformers' own, which takes json.dumps's options and leaves HTML's characters alone.
Value write_json(const Call& call) {
  const Value width = call.arguments.get(1, "indent");
  JsonStyle style{.item_separator = Text::trusted(width.is<None>() ? ", " : ","),
                  .key_separator = Text::trusted(": "),
                  .escapes_non_ascii = call.flag(0, "ensure_ascii"),
                  .sorts_keys = call.flag(3, "sort_keys")};
  if (!width.is<None>()) style.indent = to_indentation(width, call.budget);
  if (const Value separators = call.arguments.get(2, "separators"); !separators.is<None>()) {
    style.item_separator = get_item(separators, int64_t{0}, call.budget).as_text();
    style.key_separator = get_item(separators, int64_t{1}, call.budget).as_text();
  }
  return to_json(call.value, style, call.budget);
}

Value to_string(const Call& call) { return call.text(); }
Value to_list(const Call& call) { return Value::list(call.items()); }

}  // namespace

Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments, Budget& budget) {
  static const std::unordered_map<std::string_view, Value (*)(const Call&)> kFilters = {
      {"abs", absolute},
      {"capitalize", forward_to_method},
      {"count", length},
      {"d", with_default},
      {"default", with_default},
      {"dictsort", sort_dict},
      {"e", escape},
      {"escape", escape},
      {"first", end_item},
      {"float", to_float},
      {"format", format},
      {"indent", indent},
      {"int", to_integer},
      {"items", items},
      {"join", join},
      {"last", end_item},
      {"length", length},
      {"list", to_list},
      {"lower", forward_to_method},
      {"map", map},
      {"max", extreme},
      {"min", extreme},
      {"reject", select},
      {"rejectattr", select},
      {"replace", replace},
      {"reverse", reverse},
      {"safe", to_string},
      {"select", select},
      {"selectattr", select},
      {"sort", sort},
      {"string", to_string},
      {"sum", sum},
      {"title", forward_to_method},
      {"tojson", write_json},
      {"trim", forward_to_method},
      {"unique", unique},
      {"upper", forward_to_method},
  };
  const auto filter = kFilters.find(name);
  if (filter == kFilters.end()) throw Error("the filter '{}' is not supported", name);
  return filter->second({name, value, arguments, budget});
}

}  // namespace qwick::jinja
