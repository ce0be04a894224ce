#pragma once

// Grammars, as the JSON text of xgrammar's structural tags. An empty one means that the reply is free.
// Both functions throw InvalidRequest for a schema that is malformed, or strict and cannot be enforced.

#include <string>

#include "chat/conversation.h"
#include "chat/reply_parser.h"

namespace qwick {

// What a grammar puts between the think block and a call or formatted content, as the templates do.
constexpr std::string_view kAfterThinking = "\n\n";

// For a raw completion.
std::string write_grammar(const OutputFormat& format);

// For what follows the think block of a chat's reply, or for all of it unless `thinks`.
std::string write_grammar(const Conversation& conversation, const ToolSet& tools, CallFormat call_format,
                          bool thinks);

}  // namespace qwick
