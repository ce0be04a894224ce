#include "checkpoint/hub_settings.h"

#include <strings.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <fstream>

namespace qwick {
namespace {

// The first of the variables that is set and not empty.
std::string variable(std::initializer_list<const char*> names, const std::string& fallback = "") {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

std::filesystem::path path_variable(std::initializer_list<const char*> names, const std::string& fallback) {
  const std::string path = variable(names, fallback);
  return path == "~" || path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

bool is_on(std::initializer_list<const char*> names) {
  const std::string value = variable(names);
  const auto matches = [&](const char* word) { return strcasecmp(value.c_str(), word) == 0; };
  return matches("1") || matches("on") || matches("yes") || matches("true");
}

long seconds(const char* name, long fallback) {
  constexpr long kDay = 86400;
  const long value = std::strtol(variable({name}).c_str(), nullptr, 10);
  return value > 0 ? std::min(value, kDay) : fallback;
}

std::string read_token(const std::filesystem::path& home) {
  if (is_on({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) return "";
  std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) std::ifstream(path_variable({"HF_TOKEN_PATH"}, home / "token")) >> token;
  // A line end or a byte-order mark is no part of it, and must not reach a header.
  std::erase_if(token, [](unsigned char letter) { return letter <= ' ' || letter > '~'; });
  return token;
}

}  // namespace

HubSettings HubSettings::from_environment() {
  const std::filesystem::path home =
      path_variable({"HF_HOME"}, path_variable({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface");
  HubSettings settings{.endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co"),
                       .cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub"),
                       .token = read_token(home),
                       .certificates = variable({"SSL_CERT_FILE"}),
                       .offline = is_on({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}),
                       .lookup_timeout_seconds = seconds("HF_HUB_ETAG_TIMEOUT", 10),
                       .stall_timeout_seconds = seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30)};
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  return settings;
}

std::optional<HubName> HubName::parse(std::string_view text) {
  const size_t colon = text.find(':');
  const std::string_view label = colon == std::string_view::npos ? "" : text.substr(colon + 1);
  if (colon != std::string_view::npos && !is_plain_path(label)) return std::nullopt;
  text = text.substr(0, colon);
  const size_t at = text.find('@');
  const std::string_view repository = text.substr(0, at);
  const std::string_view revision = at == std::string_view::npos ? "main" : text.substr(at + 1);
  // The cache writes the slash as "--", so a name with its own could pass for another.
  if (!is_plain_path(repository) || !is_plain_path(revision) || std::ranges::count(repository, '/') != 1 ||
      repository.find("--") != std::string_view::npos) {
    return std::nullopt;
  }
  return HubName{std::string(repository), std::string(revision), std::string(label)};
}

bool is_plain_path(std::string_view text) {
  constexpr size_t kMaxLength = 200;
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("_-.+/").find(letter) != std::string_view::npos;
  };
  const std::string enclosed = "/" + std::string(text) + "/";
  return text.size() <= kMaxLength && std::ranges::all_of(text, is_plain) &&
         enclosed.find("//") == std::string::npos && enclosed.find("/.") == std::string::npos;
}

bool is_hash(std::string_view text, size_t num_digits) {
  return text.size() == num_digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace qwick
