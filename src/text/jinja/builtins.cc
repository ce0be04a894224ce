// Arguments, and the tests that follow `is`.

#include "text/jinja/builtins.h"

#include <unordered_map>

#include "base/error.h"
#include "text/jinja/operators.h"

namespace qwick::jinja {

const Value* Arguments::find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  for (const auto& [key, value] : named) {
    if (key == name) return &value;
  }
  return nullptr;
}

Value Arguments::get(size_t position, std::string_view name, const Value& fallback) const {
  const Value* value = find(position, name);
  return value != nullptr ? *value : fallback;
}

const Value& Arguments::require(size_t position, std::string_view name) const {
  const Value* value = find(position, name);
  if (value == nullptr) throw Error("the argument '{}' is missing", name);
  return *value;
}

bool apply_test(std::string_view name, const Value& value, const Arguments& arguments, Budget& budget) {
  if (name == "defined") return !value.is<Undefined>();
  if (name == "undefined") return value.is<Undefined>();
  if (name == "none") return value.is<None>();
  if (name == "string") return value.is<Text>();
  if (name == "mapping") return value.get_dict() != nullptr;
  if (name == "iterable" || name == "sequence") return is_iterable(value);
  if (name == "boolean") return value.is<bool>();
  if (name == "true") return value.is<bool>() && value.is_true();
  if (name == "false") return value.is<bool>() && !value.is_true();
  if (name == "integer") return value.is<int64_t>() || value.is<LongInteger>();
  if (name == "float") return value.is<double>();
  if (name == "number") return value.get_number() || value.is<LongInteger>();
  if (name == "callable") return value.is<Builtin>() || value.is<Macro>() || value.is<Undefined>();

  const auto leaves = [&](const Value& divisor, int64_t remainder) {
    return is_equal(apply(Operator::kModulo, value, divisor, budget), remainder, budget);
  };
  if (name == "even" || name == "odd") return leaves(int64_t{2}, name == "odd" ? 1 : 0);
  if (name == "divisibleby") return leaves(arguments.require(0, "num"), 0);
  if (name == "sameas") {
    const Value& other = arguments.require(0, "other");
    return value.is<bool>() == other.is<bool>() && is_equal(value, other, budget);
  }

  using enum Operator;
  static const std::unordered_map<std::string_view, Operator> kComparisons = {{"==", kEqual},
                                                                              {"eq", kEqual},
                                                                              {"equalto", kEqual},
                                                                              {"!=", kNotEqual},
                                                                              {"ne", kNotEqual},
                                                                              {"<", kLess},
                                                                              {"lt", kLess},
                                                                              {"lessthan", kLess},
                                                                              {"<=", kLessOrEqual},
                                                                              {"le", kLessOrEqual},
                                                                              {">", kGreater},
                                                                              {"gt", kGreater},
                                                                              {"greaterthan", kGreater},
                                                                              {">=", kGreaterOrEqual},
                                                                              {"ge", kGreaterOrEqual},
                                                                              {"in", kIn}};
  const auto comparison = kComparisons.find(name);
  if (comparison == kComparisons.end()) throw Error("the test '{}' is not supported", name);
  return apply(comparison->second, value, arguments.require(0, "other"), budget).is_true();
}

}  // namespace qwick::jinja
