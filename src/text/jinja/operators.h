#pragma once

#include <string_view>

#include "text/jinja/value.h"

namespace qwick::jinja {

enum class Operator {
  kAdd,
  kSubtract,
  kMultiply,
  kDivide,
  kFloorDivide,
  kModulo,
  kPower,
  kConcatenate,
  kEqual,
  kNotEqual,
  kLess,
  kLessOrEqual,
  kGreater,
  kGreaterOrEqual,
  kIn,
  kNotIn,
};

Value apply(Operator op, const Value& left, const Value& right, Budget& budget);
bool is_equal(const Value& left, const Value& right, Budget& budget);
bool is_less(const Value& left, const Value& right, Budget& budget);

// object.name and object[key]. What is missing is undefined, but looking into an undefined value throws.
// `name` must outlive the result.
Value get_attribute(const Value& object, std::string_view name);
Value get_item(const Value& object, const Value& key, Budget& budget);

// object[start:stop:step], in which each may be none.
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step,
                Budget& budget);

}  // namespace qwick::jinja
