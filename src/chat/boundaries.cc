#include "chat/boundaries.h"

#include <algorithm>
#include <utility>

namespace qwick {
namespace {

constexpr std::string_view kTurnOpener = "<|im_start|>";
constexpr std::string_view kReplyHeader = "<|im_start|>assistant\n";
constexpr std::string_view kResultHeader = "<|im_start|>user\n<tool_response>";

// How many tokens lie wholly in the first `size` bytes.
int count_tokens_within(std::span<const TokenId> tokens, size_t size, const Tokenizer& tokenizer) {
  size_t end = 0;
  const auto is_past = [&](TokenId token) { return (end += tokenizer.token_bytes(token).size()) > size; };
  return static_cast<int>(std::ranges::find_if(tokens, is_past) - tokens.begin());
}

// Where the system prompt's own text starts, in a template that lists the tools before it; else npos.
size_t find_end_of_tools(const MarkedText& text) {
  constexpr std::string_view kCloser = "</tools>";
  const std::string_view all = text.str();
  if (all.substr(0, text.find_mark(0)).find("<tools>") == all.npos) return all.npos;
  size_t closer = all.find(kCloser);
  while (closer != all.npos && text.has_mark(closer, closer + kCloser.size()))
    closer = all.find(kCloser, closer + 1);
  if (closer == all.npos) return all.npos;
  const size_t next = text.find_mark(closer);
  return next < all.find(kTurnOpener, closer) ? next : all.npos;
}

// For a template that is not ChatML.
std::vector<PromptBoundary> find_message_ends(std::span<const TokenId> tokens, const Tokenizer& tokenizer) {
  const auto named = tokenizer.named_tokens().find("eos_token");
  if (named == tokenizer.named_tokens().end()) return {};
  const std::optional<TokenId> closer = tokenizer.find_added_token(named->second);
  std::vector<PromptBoundary> boundaries;
  for (int i = 0; i < std::ssize(tokens); ++i) {
    if (tokens[i] == closer) boundaries.push_back({i + 1, PromptBoundary::kMessage});
  }
  if (!boundaries.empty()) boundaries.push_back({boundaries.back().position, PromptBoundary::kTurn});
  return boundaries;
}

}  // namespace

std::vector<PromptBoundary> find_boundaries(const MarkedText& text, std::span<const TokenId> tokens,
                                            const Tokenizer& tokenizer) {
  const std::optional<TokenId> opener = tokenizer.find_added_token(kTurnOpener);
  if (!opener || std::ranges::find(tokens, *opener) == tokens.end())
    return find_message_ends(tokens, tokenizer);

  std::vector<PromptBoundary> boundaries;
  if (const size_t end = find_end_of_tools(text); end != std::string::npos)
    boundaries.push_back({count_tokens_within(tokens, end, tokenizer), PromptBoundary::kShared});
  std::string head;  // of the latest turn
  bool awaits_reply = false;
  int question = 0;
  int turn = 0;
  for (int i = 0; i < std::ssize(tokens); ++i) {
    if (tokens[i] != *opener) continue;
    if (!head.empty()) boundaries.push_back({i, PromptBoundary::kMessage});
    if (head.starts_with("<|im_start|>system")) boundaries.push_back({i, PromptBoundary::kShared});
    head.clear();
    for (size_t next = i; next < tokens.size() && head.size() < kResultHeader.size(); ++next)
      head += tokenizer.token_bytes(tokens[next]);
    if (head.starts_with(kReplyHeader)) {
      turn = i + count_tokens_within(tokens.subspan(i), kReplyHeader.size(), tokenizer);
      if (std::exchange(awaits_reply, false)) question = turn;
    } else if (head.starts_with("<|im_start|>user") && !head.starts_with(kResultHeader)) {
      awaits_reply = true;
    }
  }
  if (question != 0) boundaries.push_back({question, PromptBoundary::kQuestion});
  if (turn != 0) boundaries.push_back({turn, PromptBoundary::kTurn});
  return boundaries;
}

}  // namespace qwick
