#include "chat/tool_set.h"

#include "base/error.h"
#include "chat/json_schema.h"

namespace qwick {

bool fits_in_tag(std::string_view name) {
  return !name.empty() && name.size() <= kMaxNameSize && name.find_first_of(">\n") == name.npos;
}

std::string describe_schema(const Tool& tool) {
  return fmt::format("the schema of tool '{:.100}'", tool.name);
}

ToolSet::ToolSet(std::span<const jinja::Value> definitions) {
  for (const jinja::Value& definition : definitions) {
    const jinja::Value* nested = find_member(definition, "function");
    const jinja::Value& function = nested != nullptr ? *nested : definition;
    Tool tool{.name = std::string(member_text(function, "name")),
              .is_strict = member_is_true(function, "strict")};
    if (tool.name.empty()) throw InvalidRequest("tool {} has no name", &definition - definitions.data());
    const jinja::Value* parameters = find_member(function, "parameters");
    if (parameters != nullptr && !parameters->is<jinja::None>()) tool.parameters = *parameters;
    if (positions_.try_emplace(tool.name, tools_.size()).second) tools_.push_back(std::move(tool));
  }
}

const Tool* ToolSet::find(std::string_view name) const {
  const auto found = positions_.find(name);
  return found == positions_.end() ? nullptr : &tools_[found->second];
}

}  // namespace qwick
