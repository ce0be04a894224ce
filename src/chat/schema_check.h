#pragma once

#include <map>
#include <memory>
#include <string>

#include "text/jinja/value.h"

struct pcre2_real_code_8;

namespace qwick {

// Tells whether values satisfy schemas. It passes over `format`, and the keywords that a strict schema may
// not have.
class SchemaChecker {
 public:
  // References start from `root`, which must outlive the checker.
  explicit SchemaChecker(const jinja::Value& root) : root_(root) {}

  // Throws Error for a malformed pattern, and once all its checks together have taken too long.
  bool fits(const jinja::Value& value, const jinja::Value& schema, int depth = 0);

 private:
  bool fits_combined(const jinja::Value& value, const jinja::Value& schema, int depth);
  bool fits_string(std::string_view text, const jinja::Value& schema);
  bool fits_array(const std::vector<jinja::Value>& items, const jinja::Value& schema, int depth);
  bool fits_object(const jinja::Dict& object, const jinja::Value& schema, int depth);
  bool has_match(std::string_view text, std::string_view pattern);
  void spend(size_t steps);

  const jinja::Value& root_;
  std::map<std::string, std::shared_ptr<pcre2_real_code_8>, std::less<>> patterns_;
  size_t num_steps_ = 0;
};

// Equality as JSON Schema has it: 1 is 1.0 but not true, and the order of members is no matter.
bool is_same_json(const jinja::Value& left, const jinja::Value& right);

}  // namespace qwick
