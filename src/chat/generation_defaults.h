#pragma once

// How a model's files say that it should generate.

#include <filesystem>
#include <optional>
#include <span>
#include <vector>

#include "text/tokenizer.h"

namespace qwick {

// Each is absent where the checkpoint says nothing.
struct SamplingDefaults {
  std::optional<float> temperature;
  std::optional<int> top_k;  // 0 for no limit
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

// From a GGUF file, or a folder's generation_config.json, which need not exist.
SamplingDefaults read_sampling_defaults(const std::filesystem::path& model);

// Every token that ends a reply, in order of id: those of the model's config, the tokenizer's eos_token, and
// <|im_end|> and <|endoftext|> where they are defined, since Qwen3.5's configs leave out the first.
std::vector<TokenId> find_end_tokens(std::span<const TokenId> configured, const Tokenizer& tokenizer);

}  // namespace qwick
