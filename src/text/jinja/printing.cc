#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

// Returns false if the value is not a number. fmt picks the same digits and exponent as Python.
bool write_number(const Value& value, TextBuilder& out) {
  if (const auto* integer = value.get<int64_t>()) {
    out.append(std::to_string(*integer));
  } else if (const auto* long_integer = value.get<LongInteger>()) {
    out.append(long_integer->digits);
  } else if (const auto* number = value.get<double>()) {
    const std::string digits = std::isnan(*number) ? "nan" : fmt::format("{}", *number);
    out.append(digits);
    if (digits.find_first_of(".en") == std::string::npos) out.append(".0");
  } else {
    return false;
  }
  return true;
}

// `escape` gives what stands for a character, or nothing where it stands for itself.
template <typename Escape>
void write_quoted(const Text& text, char quote, TextBuilder& out, Escape escape) {
  const std::string_view view = text.view();
  out.append({&quote, 1});
  size_t done = 0;
  for (size_t offset = 0; offset < view.size();) {
    const auto [code, size] = first_character(view.substr(offset));
    const std::string escaped = code == '\\' || code == static_cast<char32_t>(quote)
                                    ? std::string{'\\', view[offset]}
                                : code == '\n' ? "\\n"
                                : code == '\r' ? "\\r"
                                : code == '\t' ? "\\t"
                                               : escape(static_cast<uint32_t>(code));
    if (!escaped.empty()) {
      out.append(text.slice(done, offset));
      out.append(escaped, text.slice(offset, offset + size).has_mark());
      done = offset + size;
    }
    offset += size;
  }
  out.append(text.slice(done));
  out.append({&quote, 1});
}

std::string escape_for_python(uint32_t code) {
  // The separators and the "other" categories end utf8proc's list, but for the unassigned one.
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  if (code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS)) return {};
  if (code <= 0xFF) return fmt::format("\\x{:02x}", code);
  return code <= 0xFFFF ? fmt::format("\\u{:04x}", code) : fmt::format("\\U{:08x}", code);
}

std::string escape_for_json(uint32_t code, bool escapes_non_ascii) {
  if (code == '\b') return "\\b";
  if (code == '\f') return "\\f";
  if (code >= ' ' && (code < 0x7F || !escapes_non_ascii)) return {};
  if (code <= 0xFFFF) return fmt::format("\\u{:04x}", code);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD800 + ((code - 0x10000) >> 10), 0xDC00 + (code & 0x3FF));
}

void write_repr(const Value& value, TextBuilder& out, Budget& budget) {
  budget.step();
  if (write_number(value, out)) return;
  if (const Text* text = value.get<Text>()) {
    const auto has = [&](char quote) { return text->view().find(quote) != std::string_view::npos; };
    write_quoted(*text, has('\'') && !has('"') ? '"' : '\'', out, escape_for_python);
  } else if (const List* list = value.get_list()) {
    out.append(list->is_tuple ? "(" : "[");
    for (const Value& item : list->items) {
      if (&item != list->items.data()) out.append(", ");
      write_repr(item, out, budget);
    }
    out.append(!list->is_tuple ? "]" : list->items.size() == 1 ? ",)" : ")");
  } else if (const Dict* dict = value.get_dict()) {
    out.append("{");
    for (const Dict::Entry& entry : dict->entries()) {
      if (&entry != dict->entries().data()) out.append(", ");
      write_repr(entry.key, out, budget);
      out.append(": ");
      write_repr(entry.value, out, budget);
    }
    out.append("}");
  } else if (value.is<bool>()) {
    out.append(value.is_true() ? "True" : "False");
  } else if (value.is<None>() || value.is<Undefined>()) {
    out.append(value.is<None>() ? "None" : "Undefined");
  } else {
    out.append(fmt::format("<{}>", value.describe()));
  }
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, Budget& budget) : style_(style), budget_(budget), out_(budget) {}

  Text finish() { return out_.finish(); }

  void write(const Value& value, int level) {
    budget_.step();
    if (const auto* number = value.get<double>(); number != nullptr && !std::isfinite(*number)) {
      out_.append(std::isnan(*number) ? "NaN" : *number > 0 ? "Infinity" : "-Infinity");
    } else if (const Text* text = value.get<Text>()) {
      write_quoted(*text, '"', out_,
                   [&](uint32_t code) { return escape_for_json(code, style_.escapes_non_ascii); });
    } else if (const List* list = value.get_list()) {
      write_members("[]", list->items, level, [&](const Value& item) { write(item, level + 1); });
    } else if (const Dict* dict = value.get_dict()) {
      write_members("{}", order(*dict), level, [&](const Dict::Entry* entry) {
        write(to_text(entry->key, budget_), level);
        out_.append(style_.key_separator);
        write(entry->value, level + 1);
      });
    } else if (value.is<bool>() || value.is<None>()) {
      out_.append(value.is<None>() ? "null" : value.is_true() ? "true" : "false");
    } else if (!write_number(value, out_)) {
      throw Error("cannot write {} as JSON", value.describe());
    }
  }

 private:
  std::vector<const Dict::Entry*> order(const Dict& dict) {
    std::vector<const Dict::Entry*> entries;
    entries.reserve(dict.entries().size());
    for (const Dict::Entry& entry : dict.entries()) entries.push_back(&entry);
    if (style_.sorts_keys) {
      std::ranges::sort(entries,
                        [&](auto* left, auto* right) { return is_less(left->key, right->key, budget_); });
    }
    return entries;
  }

  template <typename Member, typename WriteMember>
  void write_members(std::string_view brackets, const std::vector<Member>& members, int level,
                     WriteMember write_member) {
    out_.append(brackets.substr(0, 1));
    for (size_t i = 0; i < members.size(); ++i) {
      if (i != 0) out_.append(style_.item_separator);
      start_line(level + 1);
      write_member(members[i]);
    }
    if (!members.empty()) start_line(level);
    out_.append(brackets.substr(1));
  }

  void start_line(int level) {
    if (!style_.indent) return;
    out_.append("\n");
    for (int i = 0; i < level; ++i) out_.append(*style_.indent);
  }

  const JsonStyle& style_;
  Budget& budget_;
  TextBuilder out_;
};

}  // namespace

Text to_text(const Value& value, Budget& budget) {
  if (const Text* text = value.get<Text>()) return *text;
  TextBuilder out(budget);
  if (!value.is<Undefined>()) write_repr(value, out, budget);
  return out.finish();
}

Text to_json(const Value& value, const JsonStyle& style, Budget& budget) {
  JsonWriter writer(style, budget);
  writer.write(value, 0);
  return writer.finish();
}

}  // namespace qwick::jinja
