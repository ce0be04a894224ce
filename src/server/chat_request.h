#pragma once

#include "chat/conversation.h"
#include "server/field.h"

namespace qwick {

// The conversation in a Chat Completions body.
Conversation read_conversation(const Field& body);

}  // namespace qwick
