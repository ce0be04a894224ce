#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/jinja/value.h"

namespace qwick::jinja {
namespace {

// Reads events and not a tree, as only they give every digit of a long integer.
class ValueReader : public nlohmann::json_sax<nlohmann::json> {
 public:
  Value result;

  bool null() override { return add(None()); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override { return add(value); }
  bool number_unsigned(uint64_t value) override {
    return value <= INT64_MAX ? add(static_cast<int64_t>(value)) : add_long_integer(std::to_string(value));
  }
  bool number_float(double value, const std::string& text) override {
    return text.find_first_not_of("-0123456789") == std::string::npos ? add_long_integer(text) : add(value);
  }
  bool string(std::string& value) override { return add(Text(MarkedText::from_request(value))); }
  bool key(std::string& key) override { return string(key); }
  bool binary(binary_t&) override { return false; }
  bool start_array(size_t) override { return open(); }
  bool start_object(size_t) override { return open(); }
  bool end_array() override { return add(Value::list(close())); }

  bool end_object() override {
    std::vector<Value> items = close();
    Dict dict;
    for (size_t i = 0; i < items.size(); i += 2) dict.set(std::move(items[i]), std::move(items[i + 1]));
    return add(std::move(dict));
  }

  bool parse_error(size_t offset, const std::string&, const nlohmann::json::exception&) override {
    throw Error("the JSON is malformed at byte {}", offset);
  }

 private:
  bool add(Value value) {
    (open_.empty() ? result : open_.back().emplace_back()) = std::move(value);
    return true;
  }

  bool add_long_integer(std::string_view digits) { return add(LongInteger{Text::trusted(digits)}); }

  bool open() {
    // The rest is left for the lists and dictionaries that the value is put in.
    constexpr size_t kMaxDepth = kMaxValueDepth - 16;
    if (open_.size() == kMaxDepth) throw Error("the JSON is nested over {} deep", kMaxDepth);
    open_.emplace_back();
    return true;
  }

  std::vector<Value> close() {
    std::vector<Value> items = std::move(open_.back());
    open_.pop_back();
    return items;
  }

  std::vector<std::vector<Value>> open_;  // an object's keys and values alternate
};

}  // namespace

Value parse_json(std::string_view json) {
  ValueReader reader;
  nlohmann::json::sax_parse(json, &reader);
  return std::move(reader.result);
}

}  // namespace qwick::jinja
