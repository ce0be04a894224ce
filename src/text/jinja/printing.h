#pragma once

#include <optional>

#include "text/jinja/value.h"

namespace qwick::jinja {

// Python's str(), except that an undefined value is empty.
Text to_text(const Value& value, Budget& budget);

// The options of Python's json.dumps.
struct JsonStyle {
  std::optional<Text> indent;
  Text item_separator;
  Text key_separator;
  bool escapes_non_ascii = false;
  bool sorts_keys = false;
};

Text to_json(const Value& value, const JsonStyle& style, Budget& budget);

}  // namespace qwick::jinja
