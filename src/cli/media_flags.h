#pragma once

// What the flags for pictures and video mean. vLLM gives several of them as JSON.

#include "chat/attachment_opener.h"
#include "checkpoint/vision_config.h"
#include "server/field.h"

namespace qwick {

// These throw an ApiError for a bad or unknown member.
void read_media_counts(const Field& counts, AttachmentRules& rules);
void read_processor_kwargs(const Field& kwargs, AttachmentRules& rules);
void read_media_io_kwargs(const Field& kwargs, AttachmentRules& rules);

AttachmentOpener make_opener(AttachmentRules rules, const VisionConfig& config, int max_picture_tokens,
                             int max_length);

}  // namespace qwick
