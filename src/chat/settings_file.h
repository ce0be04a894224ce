#pragma once

#include <filesystem>

#include "text/jinja/value.h"

namespace qwick {

// The object in one of a model's small JSON files; empty if there is no such file.
jinja::Dict read_settings_file(const std::filesystem::path& path);

}  // namespace qwick
