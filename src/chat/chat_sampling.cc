#include "chat/chat_sampling.h"

#include <fmt/core.h>

namespace qwick {
namespace {

Sampling published(float temperature, float top_p, int top_k, float presence_penalty = 0) {
  return {.temperature = temperature, .top_k = top_k, .top_p = top_p, .presence_penalty = presence_penalty};
}

std::string describe_mode(const Sampling& sampling) {
  return fmt::format("temperature {}, top_p {}, top_k {}, presence_penalty {}", sampling.temperature,
                     sampling.top_p, sampling.top_k, sampling.presence_penalty);
}

}  // namespace

ChatSampling::ChatSampling(const ModelConfig& config, TemplateFamily family, const Sampling& checkpoint)
    : thinking_(checkpoint), precise_thinking_(checkpoint), plain_(checkpoint) {
  const auto set_all = [&](const Sampling& sampling) { thinking_ = precise_thinking_ = plain_ = sampling; };
  const std::string_view type = config.model_type;
  // Many GGUF files name no values, and Qwen's models wander off if nothing filters their draws.
  const bool is_unfiltered =
      checkpoint.temperature == 1 && checkpoint.top_k <= 0 && checkpoint.top_p == 1 && checkpoint.min_p == 0;
  if (type.starts_with("qwen") && is_unfiltered) {
    set_all(published(0.6F, 0.95F, 20));
    plain_ = published(0.7F, 0.8F, 20);
  }
  if (type.starts_with("qwen3_5") && family >= TemplateFamily::kQwen35) {
    const bool is_first = family == TemplateFamily::kQwen35;
    const bool is_smallest = is_first && config.hidden_size == 1024;  // Qwen3.5-0.8B
    thinking_ = published(1, 0.95F, 20, is_first ? 1.5F : 0);
    precise_thinking_ = family == TemplateFamily::kQwen38 ? thinking_ : published(0.6F, 0.95F, 20);
    plain_ = is_smallest ? published(1, 1, 20, 2) : published(0.7F, 0.8F, 20, 1.5F);
  } else if (type == "qwen3_next" && family == TemplateFamily::kCoder) {
    set_all(published(1, 0.95F, 40));
  } else if (type == "qwen3_next") {
    plain_ = published(0.7F, 0.8F, 20);
  } else if (type == "qwen3" && family == TemplateFamily::kQwen3) {
    thinking_ = precise_thinking_ = published(0.6F, 0.95F, 20);
  } else if (type == "qwen2" && family == TemplateFamily::kQwq) {
    set_all(published(0.6F, 0.95F, 40));
  }
}

Sampling ChatSampling::defaults(const Prompt& prompt, std::optional<float> temperature) const {
  Sampling sampling = !prompt.thinks ? plain_ : prompt.is_precise ? precise_thinking_ : thinking_;
  sampling.temperature = temperature.value_or(sampling.temperature);
  // Code and JSON must repeat tokens.
  if (prompt.is_precise || sampling.temperature == 0) sampling.presence_penalty = 0;
  if (sampling.temperature == 0) sampling.repetition_penalty = 1;
  return sampling;
}

std::string ChatSampling::describe() const {
  return fmt::format("thinking: {}; thinking with tools or a format: {}; not thinking: {}",
                     describe_mode(thinking_), describe_mode(precise_thinking_), describe_mode(plain_));
}

}  // namespace qwick
