#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace qwick {

// Appends JSON text to a string with no tree in between, since a stream writes some for every token. It adds
// the commas, judging by the string's last character, so it can carry on where another writer stopped.
class JsonWriter {
 public:
  explicit JsonWriter(std::string& out) : out_(out) {}

  JsonWriter& begin_object() { return raw("{"); }
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_array() { return raw("["); }
  JsonWriter& end_array() { return close(']'); }
  JsonWriter& key(std::string_view name) { return string(name).close(':'); }

  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& string(std::string_view text);
  JsonWriter& string_or_null(std::string_view text) { return text.empty() ? null() : string(text); }
  JsonWriter& integer(int64_t value);
  // `value` must be finite.
  JsonWriter& number(float value);
  JsonWriter& boolean(bool value) { return raw(value ? "true" : "false"); }
  JsonWriter& null() { return raw("null"); }

  template <typename Range>
  JsonWriter& integers(const Range& values) {
    begin_array();
    for (const auto value : values) integer(value);
    return end_array();
  }

  // Text that is JSON already: a value, or members or elements with commas between them.
  JsonWriter& raw(std::string_view json);

 private:
  JsonWriter& close(char mark) {
    out_ += mark;
    return *this;
  }

  std::string& out_;
};

}  // namespace qwick
