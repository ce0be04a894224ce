#pragma once

#include <span>
#include <vector>

#include "engine/request.h"
#include "text/tokenizer.h"

namespace qwick {

// Where later prompts are likely to part from this one, whose tokens are those of `text`. Only the template
// writes special tokens, so a request's text cannot move these.
std::vector<PromptBoundary> find_boundaries(const MarkedText& text, std::span<const TokenId> tokens,
                                            const Tokenizer& tokenizer);

}  // namespace qwick
