#pragma once

#include <map>
#include <string>

#include "chat/conversation.h"
#include "server/field.h"

namespace qwick {

// The model knows only functions with one flat name. This is what the client knows one as.
struct ClientTool {
  std::string group;  // its namespace, if any
  std::string name;
  bool is_custom = false;  // it takes free text
};

Conversation read_responses_conversation(const Field& body);

// By the name that the model sees.
std::map<std::string, ClientTool> read_client_tools(const Field& body);

}  // namespace qwick
