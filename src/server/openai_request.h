#pragma once

// The request fields that the generating routes share: OpenAI's, with vLLM's additions.

#include <initializer_list>
#include <optional>
#include <vector>

#include "server/field.h"
#include "server/served_model.h"

namespace qwick {

struct ReplyOptions {
  bool streams = false;
  bool ends_with_usage = false;
  bool has_usage_in_every_chunk = false;
  bool returns_token_ids = false;
  bool spells_tokens_as_ids = false;
  bool keeps_stop_string = false;
  std::optional<int> num_top_prompt_logprobs;  // for the prompt_logprobs field
};

ReplyOptions read_reply_options(const Field& body);

std::optional<float> read_temperature(const Field& body);
// The temperature, the filters and the penalties, over those of `sampling`.
Sampling read_sampling(const Field& body, Sampling sampling);
// Over the defaults that `request` has: all but the prompt, the length and the log-probabilities, which each
// route spells in its own way. `stop` holds the stop strings.
void read_sampling_fields(const Field& body, const Field& stop, const ServedModel& model, Request& request);

std::vector<TokenId> read_token_ids(const Field& field, const ServedModel& model);
std::optional<int> read_num_top_logprobs(const Field& field);

// Refuses each of these that is set to anything but false or an empty value.
void reject_unsupported(const Field& body, std::initializer_list<std::string_view> keys);

// Throws unless the engine will take all of these. `prompt` is the field that their prompts came from.
void check_requests(const std::vector<Request>& requests, const Field& prompt, const ServedModel& model);

}  // namespace qwick
