#pragma once

// The filters, tests and methods that templates can call. None reaches beyond its arguments.

#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace qwick::jinja {

struct Arguments {
  std::vector<Value> positional;
  std::vector<std::pair<std::string_view, Value>> named;

  // The parameter that has this position and name; null if it was not given.
  const Value* find(size_t position, std::string_view name) const;
  Value get(size_t position, std::string_view name, const Value& fallback = None()) const;
  const Value& require(size_t position, std::string_view name) const;
};

// Each throws Error for a name that it does not know.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments, Budget& budget);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments, Budget& budget);
Value call_method(std::string_view name, const Value& object, const Arguments& arguments, Budget& budget);

bool has_method(const Value& object, std::string_view name);

// Python's `pattern % values`, with %s, %d and %%.
Value format_with_percent(const Text& pattern, const Value& values, Budget& budget);

}  // namespace qwick::jinja
