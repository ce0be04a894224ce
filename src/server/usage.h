#pragma once

#include <cstdint>

namespace qwick {

// The tokens of one HTTP request, over all of its prompts and choices.
struct Usage {
  int64_t prompt_tokens = 0;
  int64_t cached_tokens = 0;  // among the prompt's
  int64_t completion_tokens = 0;
  int64_t reasoning_tokens = 0;  // among the completion's
  int64_t accepted_drafts = 0;
  int64_t rejected_drafts = 0;
  int64_t parser_recoveries = 0;
};

}  // namespace qwick
