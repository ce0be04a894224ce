#pragma once

// What each POST route makes of its request. These run on workers, and throw for a bad request.

#include <string>

#include "server/field.h"
#include "server/generation.h"
#include "server/served_model.h"

namespace qwick {

constexpr std::string_view kMessagesPath = "/v1/messages";

inline ErrorShape error_shape_of(std::string_view path) {
  return path.starts_with(kMessagesPath) ? ErrorShape::kAnthropic : ErrorShape::kOpenAi;
}

struct Post {
  Field body;
  Conversation conversation;  // the body's, with its attachments opened; empty if the route reads none
};

// For /tokenize, whose body may have a prompt instead.
Conversation read_conversation_if_any(const Field& body);

ApiJob prepare_completion(Post&& post, const ServedModel& model);
ApiJob prepare_chat_completion(Post&& post, const ServedModel& model);
ApiJob prepare_response(Post&& post, const ServedModel& model);
ApiJob prepare_message(Post&& post, const ServedModel& model);

// These return the reply's body.
std::string count_message_tokens(Post&& post, const ServedModel& model);
std::string tokenize(Post&& post, const ServedModel& model);
std::string detokenize(Post&& post, const ServedModel& model);

}  // namespace qwick
