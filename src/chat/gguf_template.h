#pragma once

#include <optional>

#include "chat/chat_template.h"
#include "checkpoint/gguf_file.h"

namespace qwick {

// The template inside a GGUF file, if it has one. Publishers edit these, so one that cannot render an
// ordinary conversation gives way to Qwen's own for the family, with a warning. Throws Error if we have no
// such one.
std::optional<ChatTemplate> load_gguf_template(const GgufFile& model, const Tokenizer& tokenizer);

}  // namespace qwick
