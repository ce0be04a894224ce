#include "engine/request.h"

#include <algorithm>
#include <limits>
#include <string_view>

namespace qwick {
namespace {

// Written so that a NaN is out of range.
template <typename T>
void check_range(std::string_view field, T value, T lowest, T highest) {
  if (value >= lowest && value <= highest) return;
  if (highest == std::numeric_limits<T>::max()) {
    throw InvalidRequest("{} must be a finite number of at least {}, but is {}.", field, lowest, value);
  }
  throw InvalidRequest("{} must be between {} and {}, but is {}.", field, lowest, highest, value);
}

void check_size(std::string_view field, size_t size, size_t highest) {
  if (size > highest)
    throw InvalidRequest("{} may hold {} tokens at most, but holds {}.", field, highest, size);
}

void check_token(std::string_view field, TokenId token, int vocab_size) {
  if (token < 0 || token >= vocab_size) {
    throw InvalidRequest("{} holds the token id {}, but this model's ids run from 0 to {}.", field, token,
                         vocab_size - 1);
  }
}

void check_sampling(const Sampling& sampling) {
  check_range("temperature", sampling.temperature, 0.F, std::numeric_limits<float>::max());
  check_range("top_k", sampling.top_k, -1, std::numeric_limits<int32_t>::max());
  check_range("top_p", sampling.top_p, 0.F, 1.F);
  check_range("min_p", sampling.min_p, 0.F, 1.F);
  check_range("presence_penalty", sampling.presence_penalty, -2.F, 2.F);
  check_range("frequency_penalty", sampling.frequency_penalty, -2.F, 2.F);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.001F, 1000.F);
}

void check_biases(const std::vector<LogitBias>& biases, int vocab_size) {
  check_size("logit_bias", biases.size(), kMaxLogitBiases);
  std::vector<TokenId> tokens;
  for (const auto [token, bias] : biases) {
    check_token("logit_bias", token, vocab_size);
    check_range("Each value of logit_bias", bias, -100.F, 100.F);
    tokens.push_back(token);
  }
  std::ranges::sort(tokens);
  if (const auto twice = std::ranges::adjacent_find(tokens); twice != tokens.end()) {
    throw InvalidRequest("logit_bias holds the token id {} twice.", *twice);
  }
}

}  // namespace

void check_request(const Request& request, int vocab_size, int max_length) {
  if (request.prompt.empty()) throw InvalidRequest("The prompt must hold at least one token.");
  check_range("max_tokens", request.max_tokens.value_or(0), 0, std::numeric_limits<int>::max());
  if (std::ssize(request.prompt) + (request.max_tokens == 0 ? 0 : 1) > max_length) {
    throw PromptTooLong(request.prompt.size(), max_length);
  }
  for (const TokenId token : request.prompt) check_token("The prompt", token, vocab_size);
  for (const PromptBoundary& boundary : request.boundaries) {
    check_range("Each boundary", boundary.position, 0, static_cast<int>(request.prompt.size()));
  }
  check_range("n", request.num_choices, 1, kMaxChoices);
  check_range("The thinking budget", request.thinking_budget.value_or(0), 0, std::numeric_limits<int>::max());
  check_sampling(request.sampling);
  check_biases(request.logit_biases, vocab_size);
  check_size("stop_token_ids", request.stop_tokens.size(), kMaxStopTokens);
  for (const TokenId token : request.stop_tokens) check_token("stop_token_ids", token, vocab_size);
  const int most_logprobs = std::min(kMaxTopLogprobs, vocab_size);
  check_range("The number of top logprobs", request.num_top_logprobs.value_or(0), 0, most_logprobs);
  check_range("The number of top prompt logprobs", request.num_top_prompt_logprobs.value_or(0), 0,
              most_logprobs);
}

void check_media(const Request& request, int max_picture_tokens) {
  int64_t end = 0;
  for (const MediaSpan& span : request.media) {
    if (max_picture_tokens == 0) throw InvalidRequest("This model is served without a vision tower.");
    check_range("The rows of a picture's tokens", span.rows, 1, max_picture_tokens);
    check_range("The columns of a picture's tokens", span.columns, 1, max_picture_tokens / span.rows);
    if (span.position < end) throw InvalidRequest("Pictures must be in order, and must not overlap.");
    end = int64_t{span.position} + span.num_tokens();
    if (end > std::ssize(request.prompt)) throw InvalidRequest("A picture ends after the prompt does.");
    if (!span.decode) throw InvalidRequest("A picture has no pixels.");
  }
}

}  // namespace qwick
