#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "chat/reply_event.h"

namespace qwick {

class ToolSet;

constexpr std::string_view kThinkOpener = "<think>";
constexpr std::string_view kThinkCloser = "</think>";

// Where the prompt leaves the reply's think block.
enum class ThinkBlock {
  kUnopened,  // the model may open it with its first text
  kOpen,
  kClosed,
};

enum class CallFormat { kXml, kHermes };

// How to read the reply to one prompt.
struct ReplyRules {
  std::shared_ptr<const ToolSet> tools;  // without any, the markup of a call is text
  CallFormat call_format = CallFormat::kXml;
  bool allows_parallel_calls = true;
  bool rescues_calls = true;   // calls that end the thinking count; not so under a grammar, which they escape
  bool has_format = false;     // content is passed on exactly, and calls come only in place of it
  size_t format_newlines = 0;  // how many newlines the grammar puts before such content
  bool continues = false;      // the prompt holds the start of the reply, so leading newlines stay
};

// Sorts generated text into reasoning, content and tool calls as it arrives, in linear time. Reasoning and
// content each lose their leading newlines and trailing whitespace. The result does not depend on where the
// text was cut.
class ReplyParser {
 public:
  explicit ReplyParser(ThinkBlock start, const ReplyRules& rules = {});
  ReplyParser(const ReplyParser& other);
  ReplyParser& operator=(const ReplyParser&) = delete;
  ~ReplyParser();

  // Text that may yet prove to be markup or trailing whitespace is held back.
  std::vector<ReplyEvent> push(std::string_view text);

  // At the end of the reply. A call that is cut short, as by the token limit, is left out; one that the model
  // itself leaves unfinished becomes content.
  std::vector<ReplyEvent> finish(bool is_cut_short = false);

  // Whether the text so far ends inside the think block.
  bool is_reasoning() const;

  // How many calls have ended.
  int num_calls() const;

  // How often the markup was not as the template has it: a call inside the thinking, one that lacks a tag of
  // its wrapper, or one so broken that it became content.
  int num_recoveries() const;

  // A second call has begun where only one is allowed. Further text is ignored, so generation may stop.
  bool is_complete() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace qwick
