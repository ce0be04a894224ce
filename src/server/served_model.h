#pragma once

#include <string>
#include <vector>

#include "chat/chat_template.h"
#include "chat/generation_defaults.h"
#include "engine/engine.h"

namespace qwick {

// What the APIs serve. Everything that it points to must outlive the server.
struct ServedModel {
  std::vector<std::string> names;  // replies carry the first
  Engine* engine = nullptr;
  int vocab_size = 0;
  const Tokenizer* tokenizer = nullptr;         // null when only token ids are served
  const ChatTemplate* chat_template = nullptr;  // null for a base model too
  SamplingDefaults sampling_defaults;

  // These throw InvalidRequest, saying why, where there is none.
  const Tokenizer& require_tokenizer() const;
  const ChatTemplate& require_chat_template() const;

  // For a request that sets nothing.
  Sampling default_sampling() const;
};

}  // namespace qwick
