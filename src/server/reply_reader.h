#pragma once

#include <span>
#include <string>
#include <vector>

#include "chat/chat_template.h"
#include "engine/stop_matcher.h"
#include "server/usage.h"

namespace qwick {

// Why a reply has ended.
enum class Ending { kNone, kStop, kStopString, kCalls, kLength };

Ending to_ending(Finish finish);

// Turns one choice's outputs into the events that every chat API reports.
class ReplyReader {
 public:
  // Stop strings are matched in the content alone.
  ReplyReader(const Prompt& prompt, std::span<const std::string> stop_strings, bool keeps_stop_string);

  // Counts the output in `usage` if it is reasoning. No event has empty text, but for the ends of calls.
  std::vector<ReplyEvent> read(const Output& output, Usage& usage);

  // This may come sooner than the engine's finish.
  Ending ending() const { return ending_; }
  // For Ending::kStopString.
  const std::string& stop_string() const { return *stops_.match(); }

 private:
  void pass_on(std::vector<ReplyEvent> parsed, std::vector<ReplyEvent>& events);

  ReplyParser parser_;
  StopMatcher stops_;
  bool keeps_stop_string_;
  bool has_calls_ = false;
  Ending ending_ = Ending::kNone;
};

}  // namespace qwick
