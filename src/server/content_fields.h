#pragma once

// The content of a message, as any of the three chat APIs writes it: text, pictures and video.

#include <string>
#include <string_view>

#include "chat/conversation.h"
#include "server/field.h"

namespace qwick {

// Chat Completions' parts are joined with nothing between them. The blocks of Responses and Messages are
// texts of their own, such as the items that an MCP tool lists, so a newline keeps apart those that would run
// together.
enum class Joint { kParts, kBlocks };

void add_text(std::string_view text, Joint joint, Message& message);
void add_part(const Field& part, Joint joint, Message& message);
// `content` is a string, null, or parts.
void add_content(const Field& content, Joint joint, Message& message);
Message read_message(Role role, const Field& content, Joint joint);

// Adds a message for each part, so that one that must not reach the prompt can be dropped.
void add_instructions(Role role, const Field& content, Conversation& conversation);

// Whether a part is text that begins so.
bool is_text_starting(const Field& part, std::string_view start);

// From vLLM's mm_processor_kwargs and media_io_kwargs, which a request and the command line both have.
MediaOptions read_media_kwargs(const Field& processor_kwargs, const Field& io_kwargs, Medium medium);

// Gives the conversation's attachments what the body asks for all of them.
void apply_media_kwargs(const Field& body, Conversation& conversation);

}  // namespace qwick
