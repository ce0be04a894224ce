#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace qwick {

constexpr std::string_view kThinkOpener = "<think>";
constexpr std::string_view kThinkCloser = "</think>";

// Where the prompt leaves the reply's think block.
enum class ThinkBlock {
  kUnopened,  // the model may open it with its first text
  kOpen,
  kClosed,
};

struct ReplyEvent {
  enum class Kind { kReasoning, kContent };
  Kind kind;
  std::string text;  // never empty
};

// Sorts generated text into reasoning and content as it arrives. Each loses its leading newlines and its
// trailing whitespace, and the result does not depend on where the text was cut.
class ReplyParser {
 public:
  explicit ReplyParser(ThinkBlock start)
      : may_open_(start != ThinkBlock::kClosed), is_reasoning_(start == ThinkBlock::kOpen) {}

  // Text that may yet prove to be a tag or trailing whitespace is held back.
  std::vector<ReplyEvent> push(std::string_view text);

  // At the end of the reply, for whatever reason.
  std::vector<ReplyEvent> finish();

  // Whether the text so far ends inside the think block.
  bool is_reasoning() const { return is_reasoning_; }

 private:
  std::vector<ReplyEvent> parse(bool is_final);
  void emit(std::string_view text, std::vector<ReplyEvent>& events);

  bool may_open_;  // an opening tag counts only at the very start
  bool is_reasoning_;
  bool has_text_ = false;   // of the current kind
  std::string unread_;      // the start of what may be a tag
  std::string whitespace_;  // goes out only if text follows it
};

}  // namespace qwick
