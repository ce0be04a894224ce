#include "server/reply_reader.h"

namespace qwick {
namespace {

using Kind = ReplyEvent::Kind;

void add_content(std::string text, std::vector<ReplyEvent>& events) {
  if (!text.empty()) events.push_back({Kind::kContent, std::move(text)});
}

}  // namespace

Ending to_ending(Finish finish) {
  if (finish == Finish::kNone) return Ending::kNone;
  return finish == Finish::kLength ? Ending::kLength : Ending::kStop;
}

ReplyReader::ReplyReader(const Prompt& prompt, std::span<const std::string> stop_strings,
                         bool keeps_stop_string)
    : parser_(prompt.think_block, prompt.rules),
      stops_(stop_strings),
      keeps_stop_string_(keeps_stop_string) {}

std::vector<ReplyEvent> ReplyReader::read(const Output& output, Usage& usage) {
  std::vector<ReplyEvent> events;
  const int num_recoveries = parser_.num_recoveries();
  const bool was_reasoning = parser_.is_reasoning();
  pass_on(parser_.push(output.text), events);
  if (output.token && (was_reasoning || parser_.is_reasoning())) ++usage.reasoning_tokens;

  ending_ = parser_.is_complete() ? Ending::kStop : to_ending(output.finish);
  if (ending_ != Ending::kNone) {
    pass_on(parser_.finish(ending_ == Ending::kLength), events);
    add_content(stops_.flush(), events);
  }
  usage.parser_recoveries += parser_.num_recoveries() - num_recoveries;
  if (stops_.match() != nullptr) {
    ending_ = Ending::kStopString;
    if (keeps_stop_string_) add_content(stop_string(), events);
  }
  if (has_calls_ && (ending_ == Ending::kStop || ending_ == Ending::kStopString)) ending_ = Ending::kCalls;
  return events;
}

void ReplyReader::pass_on(std::vector<ReplyEvent> parsed, std::vector<ReplyEvent>& events) {
  for (ReplyEvent& event : parsed) {
    if (stops_.match() != nullptr) return;
    if (event.kind == Kind::kContent) {
      add_content(stops_.push(event.text), events);
      continue;
    }
    if (event.kind == Kind::kCallStart) add_content(stops_.flush(), events);
    has_calls_ |= event.kind == Kind::kCallEnd;
    const bool is_delta = event.kind == Kind::kReasoning || event.kind == Kind::kArguments;
    if (!is_delta || !event.text.empty()) events.push_back(std::move(event));
  }
}

}  // namespace qwick
