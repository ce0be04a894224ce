#include "chat/settings_file.h"

#include "base/error.h"
#include "checkpoint/model_file.h"

namespace qwick {

jinja::Dict read_settings_file(const std::filesystem::path& path) {
  if (!std::filesystem::exists(path)) return {};
  const auto file = map_model_file(path);
  try {
    const jinja::Value settings = jinja::parse_json(file->text());
    if (settings.get_dict() == nullptr) throw Error("it is not a JSON object");
    return *settings.get_dict();
  } catch (const Error& error) {
    throw Error("cannot use {}: {}", path.string(), error.what());
  }
}

}  // namespace qwick
