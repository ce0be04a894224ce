#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/printing.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

int64_t compute_integer(Operator op, int64_t left, int64_t right) {
  int64_t result = 1;
  bool overflows = false;
  if (op == Operator::kAdd) {
    overflows = __builtin_add_overflow(left, right, &result);
  } else if (op == Operator::kSubtract) {
    overflows = __builtin_sub_overflow(left, right, &result);
  } else if (op == Operator::kMultiply) {
    overflows = __builtin_mul_overflow(left, right, &result);
  } else if (op == Operator::kPower) {
    for (; right != 0; right /= 2) {
      if (right % 2 != 0) result = compute_integer(Operator::kMultiply, result, left);
      if (right > 1) left = compute_integer(Operator::kMultiply, left, left);
    }
  } else if (right == -1) {  // dividing the least integer by it would trap
    result = op == Operator::kModulo ? 0 : compute_integer(Operator::kSubtract, 0, left);
  } else {
    const bool rounds_down = left % right != 0 && (left < 0) != (right < 0);
    result = op == Operator::kModulo ? left % right + (rounds_down ? right : 0)
                                     : left / right - (rounds_down ? 1 : 0);
  }
  if (overflows) throw Error("an integer needs over 64 bits");
  return result;
}

Value compute(Operator op, const Value& left, const Value& right) {
  const auto a = left.get_number();
  const auto b = right.get_number();
  if (!a || !b) throw Error("cannot do arithmetic on {} and {}", left.describe(), right.describe());
  const bool divides = op == Operator::kDivide || op == Operator::kFloorDivide || op == Operator::kModulo;
  if (divides && *b == 0) throw Error("division by zero");
  if (left.get_integer() && right.get_integer() && op != Operator::kDivide &&
      (op != Operator::kPower || *b >= 0)) {
    return compute_integer(op, left.as_integer(), right.as_integer());
  }
  switch (op) {
    case Operator::kAdd: return *a + *b;
    case Operator::kSubtract: return *a - *b;
    case Operator::kMultiply: return *a * *b;
    case Operator::kDivide: return *a / *b;
    case Operator::kFloorDivide: return std::floor(*a / *b);
    case Operator::kModulo: return *a - *b * std::floor(*a / *b);
    default: return std::pow(*a, *b);
  }
}

Value add(const Value& left, const Value& right, Budget& budget) {
  if (left.is<Text>() && right.is<Text>()) return Text::concatenate(left.as_text(), right.as_text(), budget);
  const List* first = left.get_list();
  const List* second = right.get_list();
  if (first != nullptr && second != nullptr && first->is_tuple == second->is_tuple) {
    budget.step(first->items.size() + second->items.size());
    std::vector<Value> items = first->items;
    items.insert(items.end(), second->items.begin(), second->items.end());
    return Value::list(std::move(items), first->is_tuple);
  }
  if (!left.get_number() || !right.get_number()) {
    throw Error("cannot add {} and {}", left.describe(), right.describe());
  }
  return compute(Operator::kAdd, left, right);
}

Value multiply(const Value& left, const Value& right, Budget& budget) {
  if (left.get_integer() && (right.is<Text>() || right.get_list() != nullptr)) {
    return multiply(right, left, budget);
  }
  if (const Text* text = left.get<Text>()) {
    TextBuilder out(budget);
    for (int64_t i = 0; i < right.as_integer(); ++i) out.append(*text);
    return out.finish();
  }
  if (const List* list = left.get_list()) {
    std::vector<Value> items;
    for (int64_t i = 0; i < right.as_integer(); ++i) {
      budget.step(list->items.size() + 1);
      items.insert(items.end(), list->items.begin(), list->items.end());
    }
    return Value::list(std::move(items), list->is_tuple);
  }
  return compute(Operator::kMultiply, left, right);
}

bool contains(const Value& container, const Value& item, Budget& budget) {
  if (const Text* text = container.get<Text>()) {
    budget.spend(text->size());
    return find_text(text->view(), item.as_text().view()) != std::string_view::npos;
  }
  if (const Dict* dict = container.get_dict()) return dict->find_key(item, budget) != nullptr;
  const auto list = iterate(container, budget);
  return std::ranges::any_of(list->items, [&](const Value& other) { return is_equal(item, other, budget); });
}

Value get_loop_attribute(const Loop& loop, std::string_view name) {
  const auto& items = loop.list->items;
  const auto index = static_cast<int64_t>(loop.index);
  const int64_t length = std::ssize(items);
  if (name == "index0") return index;
  if (name == "index") return index + 1;
  if (name == "first") return index == 0;
  if (name == "last") return index == length - 1;
  if (name == "length") return length;
  if (name == "revindex") return length - index;
  if (name == "revindex0") return length - index - 1;
  if (name == "previtem" && index > 0) return items[index - 1];
  if (name == "nextitem" && index < length - 1) return items[index + 1];
  return Undefined{name};
}

// The items that a slice takes.
struct Span {
  int64_t first;
  int64_t count;
};

Span resolve_slice(int64_t size, const Value& start, const Value& stop, int64_t stride) {
  const int64_t lowest = stride > 0 ? 0 : -1;
  const int64_t highest = size + lowest;
  const auto resolve = [&](const Value& bound, int64_t fallback) {
    if (bound.is<None>()) return fallback;
    const int64_t index = bound.as_integer();
    return std::clamp(index < 0 ? index + size : index, lowest, highest);
  };
  const int64_t first = resolve(start, stride > 0 ? lowest : highest);
  const int64_t end = resolve(stop, stride > 0 ? highest : lowest);
  const int64_t distance = stride > 0 ? end - first : first - end;
  return {first, distance <= 0 ? 0 : std::abs((distance - 1) / stride) + 1};
}

// The offset that lies `count` characters after `offset`.
size_t skip_characters(std::string_view text, size_t offset, int64_t count) {
  for (; count > 0; --count) offset += first_character(text.substr(offset)).size;
  return offset;
}

Text slice_characters(const Text& text, Span span) {
  const size_t begin = skip_characters(text.view(), 0, span.first);
  return text.slice(begin, skip_characters(text.view(), begin, span.count));
}

}  // namespace

Value apply(Operator op, const Value& left, const Value& right, Budget& budget) {
  switch (op) {
    case Operator::kAdd: return add(left, right, budget);
    case Operator::kMultiply: return multiply(left, right, budget);
    case Operator::kModulo:
      return left.is<Text>() ? format_with_percent(left.as_text(), right, budget) : compute(op, left, right);
    case Operator::kConcatenate:
      return Text::concatenate(to_text(left, budget), to_text(right, budget), budget);
    case Operator::kEqual: return is_equal(left, right, budget);
    case Operator::kNotEqual: return !is_equal(left, right, budget);
    case Operator::kLess: return is_less(left, right, budget);
    case Operator::kLessOrEqual: return !is_less(right, left, budget);
    case Operator::kGreater: return is_less(right, left, budget);
    case Operator::kGreaterOrEqual: return !is_less(left, right, budget);
    case Operator::kIn: return contains(right, left, budget);
    case Operator::kNotIn: return !contains(right, left, budget);
    default: return compute(op, left, right);
  }
}

bool is_equal(const Value& left, const Value& right, Budget& budget) {
  budget.step();
  if (left.is<Text>() && right.is<Text>()) {
    budget.spend(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_text().view() == right.as_text().view();
  }
  if (left.get_integer() && right.get_integer()) return left.get_integer() == right.get_integer();
  if (left.get_number()) return left.get_number() == right.get_number();
  if (const List* a = left.get_list(), *b = right.get_list(); a != nullptr && b != nullptr) {
    const auto equal = [&](const Value& x, const Value& y) { return is_equal(x, y, budget); };
    return a->is_tuple == b->is_tuple && std::ranges::equal(a->items, b->items, equal);
  }
  if (const Dict* a = left.get_dict(), *b = right.get_dict(); a != nullptr && b != nullptr) {
    return a->entries().size() == b->entries().size() &&
           std::ranges::all_of(a->entries(), [&](const Dict::Entry& entry) {
             const Value* other = b->find_key(entry.key, budget);
             return other != nullptr && is_equal(entry.value, *other, budget);
           });
  }
  if (left.is<LongInteger>() && right.is<LongInteger>()) {
    return is_equal(left.get<LongInteger>()->digits, right.get<LongInteger>()->digits, budget);
  }
  if (left.is<Namespace>() && right.is<Namespace>()) {
    return left.get<Namespace>()->attributes == right.get<Namespace>()->attributes;
  }
  return (left.is<None>() && right.is<None>()) || (left.is<Undefined>() && right.is<Undefined>());
}

bool is_less(const Value& left, const Value& right, Budget& budget) {
  budget.step();
  if (left.get_integer() && right.get_integer()) return left.get_integer() < right.get_integer();
  if (left.get_number() && right.get_number()) return left.get_number() < right.get_number();
  if (left.is<Text>() && right.is<Text>()) {
    budget.spend(std::min(left.as_text().size(), right.as_text().size()));
    return left.as_text().view() < right.as_text().view();
  }
  if (const List* a = left.get_list(), *b = right.get_list(); a != nullptr && b != nullptr) {
    const auto [x, y] = std::ranges::mismatch(
        a->items, b->items, [&](const Value& p, const Value& q) { return is_equal(p, q, budget); });
    return y != b->items.end() && (x == a->items.end() || is_less(*x, *y, budget));
  }
  throw Error("cannot compare {} with {}", left.describe(), right.describe());
}

Value get_attribute(const Value& object, std::string_view name) {
  if (object.is<Undefined>()) throw Error("cannot read '{}' of {}", name, object.describe());
  if (const Loop* loop = object.get<Loop>()) return get_loop_attribute(*loop, name);
  // A method comes before a key of its name: in Jinja2, schema.items is never the schema's "items".
  if (has_method(object, name)) return Builtin{name};
  const Dict* dict = object.is<Namespace>() ? object.get<Namespace>()->attributes : object.get_dict();
  const Value* value = dict != nullptr ? dict->find(name) : nullptr;
  return value != nullptr ? *value : Undefined{name};
}

Value get_item(const Value& object, const Value& key, Budget& budget) {
  if (object.is<Undefined>()) throw Error("cannot index {}", object.describe());
  if (const Dict* dict = object.is<Namespace>() ? object.get<Namespace>()->attributes : object.get_dict()) {
    const Value* value = dict->find_key(key, budget);
    return value != nullptr ? *value : Value();
  }
  const List* list = object.get_list();
  const Text* text = object.get<Text>();
  if (!key.get_integer() || (list == nullptr && text == nullptr)) return {};
  if (text != nullptr) budget.spend(text->size());
  const auto size =
      static_cast<int64_t>(list != nullptr ? list->items.size() : count_characters(text->view()));
  const int64_t index = key.as_integer() + (key.as_integer() < 0 ? size : 0);
  if (index < 0 || index >= size) return {};
  return list != nullptr ? list->items[index] : slice_characters(*text, {index, 1});
}

Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget) {
  const int64_t stride = step.is<None>() ? 1 : step.as_integer();
  if (stride == 0) throw Error("a slice's step cannot be zero");
  const Text* text = object.get<Text>();
  if (text != nullptr && stride == 1) {
    budget.spend(text->size());
    const auto size = static_cast<int64_t>(count_characters(text->view()));
    return slice_characters(*text, resolve_slice(size, start, stop, stride));
  }
  if (text == nullptr && object.get_list() == nullptr) throw Error("cannot slice {}", object.describe());
  const auto list = iterate(object, budget);
  const Span span = resolve_slice(std::ssize(list->items), start, stop, stride);
  budget.step(span.count);
  std::vector<Value> items;
  items.reserve(span.count);
  for (int64_t i = 0; i < span.count; ++i) items.push_back(list->items[span.first + i * stride]);
  if (text == nullptr) return Value::list(std::move(items), list->is_tuple);
  TextBuilder out(budget);
  for (const Value& character : items) out.append(character.as_text());
  return out.finish();
}

}  // namespace qwick::jinja
