#pragma once

#include "chat/conversation.h"
#include "server/field.h"

namespace qwick {

// The conversation in a body of Anthropic's Messages API.
Conversation read_messages_conversation(const Field& body);

}  // namespace qwick
