#pragma once

// What each POST route makes of its body. These run on workers, and throw for a bad request.

#include <string>

#include "server/field.h"
#include "server/generation.h"
#include "server/served_model.h"

namespace qwick {

constexpr std::string_view kMessagesPath = "/v1/messages";

inline ErrorShape error_shape_of(std::string_view path) {
  return path.starts_with(kMessagesPath) ? ErrorShape::kAnthropic : ErrorShape::kOpenAi;
}

ApiJob prepare_completion(const Field& body, const ServedModel& model);
ApiJob prepare_chat_completion(const Field& body, const ServedModel& model);
ApiJob prepare_response(const Field& body, const ServedModel& model);
ApiJob prepare_message(const Field& body, const ServedModel& model);

// These return the reply's body.
std::string count_message_tokens(const Field& body, const ServedModel& model);
std::string tokenize(const Field& body, const ServedModel& model);
std::string detokenize(const Field& body, const ServedModel& model);

}  // namespace qwick
