#pragma once

// For the readers of config.json alone, as it brings in the whole JSON library.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "base/error.h"
#include "quant/weight_format.h"

namespace qwick {

// The JSON object that a file holds.
nlohmann::json read_object(const std::filesystem::path& path);

// A short form for messages. A nested value is not written out, since that would recurse as deep as it is.
inline std::string describe(const nlohmann::json& value) {
  constexpr size_t kMaxLength = 80;
  if (!std::ranges::all_of(value, &nlohmann::json::is_primitive))
    return fmt::format("a nested {}", value.type_name());
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kMaxLength ? text.substr(0, kMaxLength) + "..." : text;
}

// One object of a config. A null field counts as absent, and a getter with no fallback requires its field.
class Fields {
 public:
  Fields(const nlohmann::json& object, std::string prefix) : object_(&object), prefix_(std::move(prefix)) {}

  const nlohmann::json* find(const char* key) const {
    const auto found = object_->find(key);
    return found == object_->end() || found->is_null() ? nullptr : &*found;
  }

  [[noreturn]] void refuse(const char* key, std::string_view need) const {
    const nlohmann::json* value = find(key);
    throw Error("{}{} is {}, but must be {}", prefix_, key, value != nullptr ? describe(*value) : "missing",
                need);
  }

  // For a setting of which we implement one value, which is also its default.
  void expect(const char* key, const nlohmann::json& only, std::string_view reason) const {
    const nlohmann::json* value = find(key);
    if (value != nullptr && *value != only) refuse(key, fmt::format("{}: {}", only.dump(), reason));
  }

  int count(const char* key, int most, std::optional<int> fallback = {}) const {
    const nlohmann::json* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    const double given = value != nullptr && value->is_number() ? value->get<double>() : 0;
    if (given < 1 || given > most || given != std::floor(given)) {
      refuse(key, fmt::format("a whole number from 1 to {}", most));
    }
    return static_cast<int>(given);
  }

  int width(const char* key, int most) const {
    const int value = count(key, most);
    if (value % kColumnMultiple != 0) refuse(key, fmt::format("a multiple of {}", kColumnMultiple));
    return value;
  }

  double positive(const char* key, std::optional<double> fallback = {}) const {
    const nlohmann::json* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    const double given = value != nullptr && value->is_number() ? value->get<double>() : 0;
    if (given < 1e-30 || given > 1e30) refuse(key, "a positive number");
    return given;
  }

  // Absent or 0 gives the fallback.
  double nonzero(const char* key, double fallback) const {
    const nlohmann::json* value = find(key);
    return value != nullptr && *value == 0 ? fallback : positive(key, fallback);
  }

  bool flag(const char* key, bool fallback) const {
    const nlohmann::json* value = find(key);
    if (value != nullptr && !value->is_boolean()) refuse(key, "true or false");
    return value != nullptr ? value->get<bool>() : fallback;
  }

  std::string text(const char* key, std::optional<std::string> fallback = {}) const {
    const nlohmann::json* value = find(key);
    if (value == nullptr && fallback) return *fallback;
    if (value == nullptr || !value->is_string()) refuse(key, "a string");
    return value->get<std::string>();
  }

  // An empty object counts as absent.
  std::optional<Fields> section(const char* key) const {
    const nlohmann::json* value = find(key);
    if (value != nullptr && !value->is_object()) refuse(key, "an object");
    if (value == nullptr || value->empty()) return std::nullopt;
    return Fields(*value, prefix_ + key + ".");
  }

  bool has_sections() const { return std::ranges::any_of(*object_, &nlohmann::json::is_object); }

 private:
  const nlohmann::json* object_;
  std::string prefix_;
};

}  // namespace qwick
