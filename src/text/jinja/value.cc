#include "text/jinja/value.h"

#include <algorithm>

#include "base/error.h"
#include "text/unicode.h"

namespace qwick::jinja {
namespace {

int depth_around(const Value& item) {
  if (item.depth() >= kMaxValueDepth) throw Error("a value is nested over {} deep", kMaxValueDepth);
  return item.depth() + 1;
}

// No string starts with the byte that an integer's key does.
std::optional<std::string> index_key(const Value& key) {
  if (const Text* text = key.get<Text>()) return std::string(text->view());
  if (const auto integer = key.get_integer()) return "\xFF" + std::to_string(*integer);
  return std::nullopt;
}

}  // namespace

Value::Value(Dict dict) : data_(std::make_shared<const Dict>(std::move(dict))) {}

Value Value::list(std::vector<Value> items, bool is_tuple) {
  int depth = 1;
  for (const Value& item : items) depth = std::max(depth, depth_around(item));
  return std::make_shared<const List>(List{std::move(items), is_tuple, depth});
}

const List* Value::get_list() const {
  const auto* list = get<std::shared_ptr<const List>>();
  return list != nullptr ? list->get() : nullptr;
}

const Dict* Value::get_dict() const {
  const auto* dict = get<std::shared_ptr<const Dict>>();
  return dict != nullptr ? dict->get() : nullptr;
}

std::optional<int64_t> Value::get_integer() const {
  if (const auto* integer = get<int64_t>()) return *integer;
  if (const auto* boolean = get<bool>()) return *boolean ? 1 : 0;
  return std::nullopt;
}

std::optional<double> Value::get_number() const {
  if (const auto integer = get_integer()) return static_cast<double>(*integer);
  if (const auto* number = get<double>()) return *number;
  return std::nullopt;
}

const Text& Value::as_text() const {
  if (!is<Text>()) throw Error("expected a string, but got {}", describe());
  return *get<Text>();
}

int64_t Value::as_integer() const {
  if (const auto integer = get_integer()) return *integer;
  throw Error("expected an integer, but got {}", describe());
}

bool Value::is_true() const {
  if (const auto number = get_number()) return *number != 0;
  if (const Text* text = get<Text>()) return text->size() != 0;
  if (const List* list = get_list()) return !list->items.empty();
  if (const Dict* dict = get_dict()) return !dict->entries().empty();
  return !is<Undefined>() && !is<None>();
}

int Value::depth() const {
  if (const List* list = get_list()) return list->depth;
  if (const Dict* dict = get_dict()) return dict->depth();
  if (const Loop* loop = get<Loop>()) return loop->list->depth;
  return 0;
}

std::string Value::describe() const {
  if (const auto* undefined = get<Undefined>()) {
    return undefined->name.empty() ? "an undefined value"
                                   : fmt::format("the undefined '{}'", undefined->name);
  }
  if (is<None>()) return "none";
  if (is<bool>()) return "a boolean";
  if (is<int64_t>()) return "an integer";
  if (is<double>()) return "a float";
  if (is<LongInteger>()) return "an integer beyond 64 bits";
  if (is<Text>()) return "a string";
  if (get_list() != nullptr) return get_list()->is_tuple ? "a tuple" : "a list";
  if (get_dict() != nullptr) return "a dictionary";
  if (is<Namespace>()) return "a namespace";
  return is<Loop>() ? "a loop" : "a function";
}

void Dict::set(Value key, Value value) {
  auto indexed = index_key(key);
  if (!indexed) throw Error("a key must be a string or an integer, not {}", key.describe());
  depth_ = std::max(depth_, depth_around(value));
  const auto [position, is_new] = positions_.try_emplace(std::move(*indexed), entries_.size());
  if (is_new) {
    entries_.push_back({std::move(key), std::move(value)});
  } else {
    entries_[position->second].value = std::move(value);
  }
}

const Value* Dict::find(std::string_view key) const {
  const auto position = positions_.find(key);
  return position == positions_.end() ? nullptr : &entries_[position->second].value;
}

const Value* Dict::find_key(const Value& key, Budget& budget) const {
  const auto indexed = index_key(key);
  if (!indexed) return nullptr;
  budget.spend(indexed->size());
  return find(*indexed);
}

bool is_iterable(const Value& value) {
  return value.get_list() != nullptr || value.get_dict() != nullptr || value.is<Text>() ||
         value.is<Undefined>();
}

std::shared_ptr<const List> iterate(const Value& value, Budget& budget) {
  if (const auto* list = value.get<std::shared_ptr<const List>>()) return *list;
  if (!is_iterable(value)) throw Error("cannot loop over {}", value.describe());
  auto list = std::make_shared<List>();
  if (const Dict* dict = value.get_dict()) {
    budget.step(dict->entries().size());
    for (const Dict::Entry& entry : dict->entries()) list->items.push_back(entry.key);
  } else if (const Text* text = value.get<Text>()) {
    budget.step(text->size());
    for (size_t begin = 0, end = 0; begin < text->size(); begin = end) {
      end += first_character(text->view().substr(begin)).size;
      list->items.emplace_back(text->slice(begin, end));
    }
  }
  return list;
}

Value items_of(const Dict& dict, Budget& budget) {
  budget.step(4 * dict.entries().size());
  std::vector<Value> items;
  items.reserve(dict.entries().size());
  for (const auto& [key, value] : dict.entries())
    items.push_back(Value::list({key, value}, /*is_tuple=*/true));
  return Value::list(std::move(items));
}

}  // namespace qwick::jinja
