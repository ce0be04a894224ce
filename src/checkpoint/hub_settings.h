#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace qwick {

// The variables of huggingface_hub, with its defaults.
struct HubSettings {
  std::string endpoint;  // with no slash at the end
  std::filesystem::path cache;
  std::string token;         // empty for none
  std::string certificates;  // empty for the system's
  bool offline = false;
  long lookup_timeout_seconds = 0;
  long stall_timeout_seconds = 0;

  static HubSettings from_environment();
};

// Its fields are safe to use in a path.
struct HubName {
  std::string repository;  // "owner/name"
  std::string revision;    // a branch, tag or commit
  std::string label;       // which GGUF model; may be empty

  // Absent unless `text` is "owner/name[@revision][:label]".
  static std::optional<HubName> parse(std::string_view text);
};

// Names between slashes, none of which can lead out of a folder.
bool is_plain_path(std::string_view text);

// Whether `text` is that many lower-case hexadecimal digits.
bool is_hash(std::string_view text, size_t num_digits);

constexpr size_t kSha1Digits = 40;
constexpr size_t kSha256Digits = 64;

}  // namespace qwick
