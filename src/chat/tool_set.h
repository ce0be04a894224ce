#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "text/jinja/value.h"

namespace qwick {

// The longest name of a tool or a parameter, in bytes.
constexpr size_t kMaxNameSize = 256;

// Whether the name can stand in a tag such as <function=NAME>.
bool fits_in_tag(std::string_view name);

struct Tool {
  std::string name;
  jinja::Value parameters;  // a JSON Schema, or undefined
  bool is_strict = false;
};

// For messages.
std::string describe_schema(const Tool& tool);

// The tools of one request.
class ToolSet {
 public:
  // From objects of the form that Conversation::tools gives. Throws InvalidRequest if one has no name.
  explicit ToolSet(std::span<const jinja::Value> definitions);

  // Of several with one name, only the first is here.
  const std::vector<Tool>& tools() const { return tools_; }
  const Tool* find(std::string_view name) const;

 private:
  std::vector<Tool> tools_;
  std::map<std::string, size_t, std::less<>> positions_;
};

}  // namespace qwick
