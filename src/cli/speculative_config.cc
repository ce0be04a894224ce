#include "cli/speculative_config.h"

#include <spdlog/spdlog.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"

namespace qwick {
namespace {

DraftMethod method_named(const std::string& name) {
  // vLLM has a name for each family's head, such as qwen3_next_mtp.
  if (name == "mtp" || name.ends_with("_mtp")) return DraftMethod::kMtp;
  if (name == "ngram" || name == "[ngram]") return DraftMethod::kCopy;
  if (name == "auto") return DraftMethod::kAuto;
  throw Error("--speculative-config: the method must be mtp, ngram or auto, but is '{}'.", name);
}

}  // namespace

Speculation parse_speculative_config(std::string_view text) {
  const Json config = Json::parse(text, nullptr, false);
  if (!config.is_object() || !config.contains("method") || !config["method"].is_string()) {
    throw Error(
        R"(--speculative-config must be JSON such as {{"method":"mtp","num_speculative_tokens":2}}.)");
  }
  Speculation speculation{method_named(config["method"])};
  for (const auto& [key, value] : config.items()) {
    if (key == "method" || value.is_null()) continue;
    if (key != "num_speculative_tokens" || speculation.method == DraftMethod::kAuto) {
      spdlog::info("--speculative-config: {} has no effect", key);
    } else if (value.is_number_integer() && value >= 1 && value <= kMaxDrafts) {
      speculation.num_drafts = value;
    } else {
      throw Error("--speculative-config: num_speculative_tokens must be a whole number from 1 to {}.",
                  kMaxDrafts);
    }
  }
  return speculation;
}

}  // namespace qwick
