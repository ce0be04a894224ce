#pragma once

// The one way from a conversation to a request and the reading of its reply, whichever API brought it.

#include <string_view>

#include "server/field.h"
#include "server/generation.h"
#include "server/reply_reader.h"
#include "server/served_model.h"

namespace qwick {

// What an API calls the fields that the three spell differently.
struct ChatFieldNames {
  std::string_view max_tokens;
  std::string_view stop = "stop";
};

struct ChatJob {
  ApiJob job;          // one request, not yet checked, and no format
  ReplyReader reader;  // to copy for each choice
};

ChatJob prepare_chat(Conversation conversation, const Field& body, const ChatFieldNames& names,
                     const ServedModel& model);

}  // namespace qwick
