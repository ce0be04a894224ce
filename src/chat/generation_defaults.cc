#include "chat/generation_defaults.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "chat/settings_file.h"
#include "checkpoint/gguf_file.h"
#include "checkpoint/model_file.h"

namespace qwick {

namespace {

// As generation_config.json would have them.
jinja::Dict read_gguf_settings(const GgufFile& model) {
  jinja::Dict settings;
  for (const auto& [name, key] : {std::pair{"temperature", "temp"},
                                  {"top_k", "top_k"},
                                  {"top_p", "top_p"},
                                  {"min_p", "min_p"},
                                  {"repetition_penalty", "penalty_repeat"}}) {
    if (const auto value = model.number(std::string("general.sampling.") + key)) settings.set(name, *value);
  }
  return settings;
}

}  // namespace

SamplingDefaults read_sampling_defaults(const std::filesystem::path& model) {
  const auto path = is_gguf(model) ? model : model / kGenerationConfigFile;
  const jinja::Dict settings =
      is_gguf(model) ? read_gguf_settings(GgufFile(model)) : read_settings_file(path);
  const auto read = [&](std::string_view key, double lowest, double highest) -> std::optional<float> {
    const jinja::Value* value = settings.find(key);
    if (value == nullptr || value->is<jinja::None>()) return std::nullopt;
    const auto number = value->get_number();
    if (!number || !(*number >= lowest && *number <= highest)) {
      throw Error("cannot use {}: {} must be a number from {} to {}", path.string(), key, lowest, highest);
    }
    return static_cast<float>(*number);
  };
  SamplingDefaults defaults{.temperature = read("temperature", 0, 100),
                            .top_p = read("top_p", 1e-6, 1),
                            .min_p = read("min_p", 0, 1),
                            .repetition_penalty = read("repetition_penalty", 0.01, 100)};
  if (const auto top_k = read("top_k", -1, 1 << 24)) defaults.top_k = std::max(static_cast<int>(*top_k), 0);
  return defaults;
}

std::vector<TokenId> find_end_tokens(std::span<const TokenId> configured, const Tokenizer& tokenizer) {
  std::set<TokenId> tokens(configured.begin(), configured.end());
  const auto add = [&](std::string_view text) {
    if (const auto token = tokenizer.find_added_token(text)) tokens.insert(*token);
  };
  const auto& named = tokenizer.named_tokens();
  if (const auto eos = named.find("eos_token"); eos != named.end()) add(eos->second);
  add("<|im_end|>");
  add("<|endoftext|>");
  return {tokens.begin(), tokens.end()};
}

}  // namespace qwick
