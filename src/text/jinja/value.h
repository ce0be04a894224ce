#pragma once

// What templates compute with. It follows Python, since templates are written against Jinja2.

#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "text/jinja/text.h"

namespace qwick::jinja {

struct List;
class Dict;
struct Statement;

// Lists and dictionaries nest at most this deep, which bounds every recursion over values.
constexpr int kMaxValueDepth = 128;

struct Undefined {
  std::string_view name;  // for messages; empty if unknown
};
struct None {};
struct LongInteger {  // beyond 64 bits: it can be printed and compared for equality, no more
  Text digits;
};
struct Namespace {
  Dict* attributes;  // the rendering owns it, so that a cycle cannot leak
};
struct Loop {
  std::shared_ptr<const List> list;
  size_t index;
};
struct Builtin {
  std::string_view name;
};
struct Macro {
  const Statement* definition;
  size_t scope_index;  // where it was defined,
  size_t scope_id;     // if that scope still lives
};

class Value {
  using Data =
      std::variant<Undefined, None, bool, int64_t, double, LongInteger, Text, std::shared_ptr<const List>,
                   std::shared_ptr<const Dict>, Namespace, Loop, Builtin, Macro>;

 public:
  Value() = default;
  template <typename T, typename = std::enable_if_t<std::is_class_v<T> && !std::is_same_v<T, Value>>,
            typename = decltype(Data(std::declval<T>()))>
  Value(T value) : data_(std::move(value)) {}
  template <std::same_as<bool> T>
  Value(T value) : data_(value) {}
  Value(int64_t value) : data_(value) {}
  Value(double value) : data_(value) {}
  Value(Dict dict);
  static Value list(std::vector<Value> items, bool is_tuple = false);

  template <typename T>
  const T* get() const {
    return std::get_if<T>(&data_);
  }
  template <typename T>
  bool is() const {
    return std::holds_alternative<T>(data_);
  }
  const List* get_list() const;
  const Dict* get_dict() const;
  std::optional<int64_t> get_integer() const;  // booleans count, as in Python
  std::optional<double> get_number() const;

  // These throw Error, naming what the value is instead.
  const Text& as_text() const;
  int64_t as_integer() const;

  bool is_true() const;
  int depth() const;
  std::string describe() const;  // such as "a list"

 private:
  Data data_;
};

struct List {
  std::vector<Value> items;
  bool is_tuple = false;
  int depth = 1;
};

// Keeps the order of insertion. Keys are strings or integers.
class Dict {
 public:
  struct Entry {
    Value key;
    Value value;
  };

  void set(Value key, Value value);
  void set(const char* key, Value value) { set(Text::trusted(key), std::move(value)); }
  const Value* find(std::string_view key) const;
  const Value* find_key(const Value& key, Budget& budget) const;
  const std::vector<Entry>& entries() const { return entries_; }
  int depth() const { return depth_; }

 private:
  std::vector<Entry> entries_;
  std::map<std::string, size_t, std::less<>> positions_;
  int depth_ = 1;
};

// What a for loop would visit: a list's items, a dictionary's keys or a string's characters.
std::shared_ptr<const List> iterate(const Value& value, Budget& budget);
bool is_iterable(const Value& value);

// (key, value) tuples.
Value items_of(const Dict& dict, Budget& budget);

// Every string in the result, keys included, is marked as a request's. Throws Error for malformed JSON.
Value parse_json(std::string_view json);

}  // namespace qwick::jinja
