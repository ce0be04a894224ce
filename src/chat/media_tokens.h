#pragma once

// A template writes one pad token for each picture or video. These make of it what the model was trained on.

#include <span>
#include <vector>

#include "chat/chat_template.h"

namespace qwick {

// The opened attachments of the messages, in their order.
std::vector<const Attachment*> list_attachments(std::span<const Message> messages);

// Replaces each video's start, pad and end with a timestamp and those three for each pair of its frames.
MarkedText spell_out_videos(MarkedText text, std::span<const Attachment* const> attachments);

// Repeats each pad for every token of its picture, moves the boundaries to match, and sets the prompt's
// media. Throws InvalidRequest unless the template has written a pad for each.
void expand_pads(Prompt& prompt, std::span<const Attachment* const> attachments, const Tokenizer& tokenizer);

}  // namespace qwick
