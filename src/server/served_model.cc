#include "server/served_model.h"

namespace qwick {

const Tokenizer& ServedModel::require_tokenizer() const {
  if (tokenizer == nullptr) {
    throw InvalidRequest(
        "this needs a tokenizer, but the server runs with --skip-tokenizer-init: send token ids to "
        "/v1/completions");
  }
  return *tokenizer;
}

const ChatTemplate& ServedModel::require_chat_template() const {
  require_tokenizer();
  if (chat_template == nullptr) {
    throw InvalidRequest(
        "{} has no usable chat template, so it can only complete text, through /v1/completions",
        names.front());
  }
  return *chat_template;
}

Sampling ServedModel::default_sampling() const {
  Sampling sampling;
  sampling.temperature = sampling_defaults.temperature.value_or(sampling.temperature);
  sampling.top_k = sampling_defaults.top_k.value_or(sampling.top_k);
  sampling.top_p = sampling_defaults.top_p.value_or(sampling.top_p);
  sampling.min_p = sampling_defaults.min_p.value_or(sampling.min_p);
  sampling.repetition_penalty = sampling_defaults.repetition_penalty.value_or(sampling.repetition_penalty);
  return sampling;
}

}  // namespace qwick
