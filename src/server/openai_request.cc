#include "server/openai_request.h"

#include <fmt/core.h>

#include <charconv>
#include <limits>

#include "engine/stop_matcher.h"
#include "server/api_error.h"
#include "server/limits.h"

namespace qwick {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

std::vector<LogitBias> read_logit_biases(const Field& field, int vocab_size) {
  std::vector<LogitBias> biases;
  field.for_each_member([&](std::string_view key, const Field& value) {
    TokenId token = -1;
    const char* end = std::from_chars(key.begin(), key.end(), token).ptr;
    if (end != key.end() || token < 0 || token >= vocab_size) {
      field.reject(
          fmt::format("must have token ids from 0 to {} as keys, but has '{:.40}'", vocab_size - 1, key));
    }
    if (biases.size() == kMaxLogitBiases)
      field.reject(fmt::format("may name at most {} tokens", kMaxLogitBiases));
    biases.push_back({token, value.number(-100, 100)});
  });
  return biases;
}

std::vector<std::string> read_stop_strings(const Field& field, const ServedModel& model) {
  std::vector<std::string> stops;
  if (field.is_string()) {
    stops.push_back(field.string());
  } else if (field && !field.is_array()) {
    field.reject_type("a string or an array of strings");
  } else {
    if (field.size() > kMaxStopStrings)
      field.reject(fmt::format("may hold at most {} strings", kMaxStopStrings));
    for (size_t i = 0; i < field.size(); ++i) stops.push_back(field.at(i).string());
  }
  std::erase(stops, "");
  for (const std::string& stop : stops) {
    if (model.tokenizer == nullptr)
      field.reject("needs a tokenizer, but the server runs with --skip-tokenizer-init");
    if (stop.size() > kMaxStopStringBytes) {
      field.reject(fmt::format("may hold strings of at most {} bytes", kMaxStopStringBytes));
    }
  }
  return stops;
}

void reject_unsupported_sampling(const Field& body, const Request& request) {
  reject_unsupported(body, {"grammar", "json_schema", "use_beam_search", "bad_words", "allowed_token_ids",
                            "logits_processors", "truncate_prompt_tokens"});
  if (body["best_of"].integer_or(1, 1, kMaxInt) > request.num_choices) {
    body["best_of"].reject("is not supported above 'n'");
  }
  // Load generators send it beside ignore_eos, where nothing can end a reply early anyway.
  const bool may_end_early =
      !request.ignore_eos || !request.stop_strings.empty() || !request.stop_tokens.empty();
  if (body["min_tokens"].integer_or(0, 0, kMaxInt) > 0 && may_end_early) {
    body["min_tokens"].reject("is supported only with 'ignore_eos' and no stops");
  }
}

}  // namespace

ReplyOptions read_reply_options(const Field& body) {
  const Field stream_options = body["stream_options"];
  return {
      .streams = body["stream"].boolean_or(false),
      .ends_with_usage = stream_options["include_usage"].boolean_or(false),
      .has_usage_in_every_chunk = stream_options["continuous_usage_stats"].boolean_or(false),
      .returns_token_ids = body["return_token_ids"].boolean_or(false),
      .spells_tokens_as_ids = body["return_tokens_as_token_ids"].boolean_or(false),
      .keeps_stop_string = body["include_stop_str_in_output"].boolean_or(false),
      .num_top_prompt_logprobs = read_num_top_logprobs(body["prompt_logprobs"]),
  };
}

std::optional<float> read_temperature(const Field& body) {
  const Field field = body["temperature"];
  return field ? std::optional(field.number(0, 100)) : std::nullopt;
}

Sampling read_sampling(const Field& body, Sampling sampling) {
  sampling.temperature = read_temperature(body).value_or(sampling.temperature);
  sampling.top_k = body["top_k"].integer_or(sampling.top_k, -1, kMaxInt);
  sampling.top_p = body["top_p"].number_or(sampling.top_p, 0, 1);
  sampling.min_p = body["min_p"].number_or(sampling.min_p, 0, 1);
  sampling.presence_penalty = body["presence_penalty"].number_or(sampling.presence_penalty, -2, 2);
  sampling.frequency_penalty = body["frequency_penalty"].number_or(sampling.frequency_penalty, -2, 2);
  sampling.repetition_penalty =
      body["repetition_penalty"].number_or(sampling.repetition_penalty, 0.001, 1000);
  return sampling;
}

void read_sampling_fields(const Field& body, const Field& stop, const ServedModel& model, Request& request) {
  request.num_choices = body["n"].integer_or(1, 1, kMaxChoices);
  request.sampling = read_sampling(body, request.sampling);
  // llama.cpp's clients send -1 for no seed.
  if (const Field seed = body["seed"]; seed && seed.json_text() != "-1") request.seed = seed.bits();
  request.logit_biases = read_logit_biases(body["logit_bias"], model.vocab_size);
  request.stop_strings = read_stop_strings(stop, model);
  const Field stop_tokens = body["stop_token_ids"];
  if (stop_tokens.size() > kMaxStopTokens)
    stop_tokens.reject(fmt::format("may hold at most {} ids", kMaxStopTokens));
  request.stop_tokens = read_token_ids(stop_tokens, model);
  request.ignore_eos = body["ignore_eos"].boolean_or(false);
  request.skip_special_tokens = body["skip_special_tokens"].boolean_or(true);
  reject_unsupported_sampling(body, request);
}

std::vector<TokenId> read_token_ids(const Field& field, const ServedModel& model) {
  std::vector<TokenId> tokens(field.size());
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = field.at(i).integer(0, model.vocab_size - 1);
  return tokens;
}

std::optional<int> read_num_top_logprobs(const Field& field) {
  return field ? std::optional<int>(field.integer(0, kMaxTopLogprobs)) : std::nullopt;
}

void reject_unsupported(const Field& body, std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const Field field = body[key];
    const std::string value = field.json_text();
    if (field && value != "false" && value != "[]" && value != "{}" && value != "\"\"") {
      field.reject("is not supported");
    }
  }
}

void check_requests(const std::vector<Request>& requests, const Field& prompt, const ServedModel& model) {
  size_t num_listed = 0;
  for (const Request& request : requests) {
    if (request.prompt.empty()) prompt.reject("must come to at least one token");
    try {
      check_request(request, model.vocab_size, model.engine->max_length());
    } catch (const PromptTooLong& error) {
      throw ApiError(400, error.what(), prompt.name(), std::string(kTooLongCode));
    }
    num_listed +=
        request.prompt.size() * request.num_choices * (1 + request.num_top_prompt_logprobs.value_or(0));
  }
  if (num_listed > kMaxListedTokens) {
    prompt.reject(
        fmt::format("comes to {} tokens, counting each choice and each alternative; the limit is {}",
                    num_listed, kMaxListedTokens));
  }
}

}  // namespace qwick
