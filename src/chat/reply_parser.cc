#include "chat/reply_parser.h"

#include <algorithm>

namespace qwick {
namespace {

// The size of the longest end of `text` that more text could make into `tag`.
size_t measure_partial_tag(std::string_view text, std::string_view tag) {
  size_t size = std::min(text.size(), tag.size() - 1);
  while (!text.ends_with(tag.substr(0, size))) --size;
  return size;
}

}  // namespace

std::vector<ReplyEvent> ReplyParser::push(std::string_view text) {
  unread_ += text;
  return parse(/*is_final=*/false);
}

std::vector<ReplyEvent> ReplyParser::finish() { return parse(/*is_final=*/true); }

std::vector<ReplyEvent> ReplyParser::parse(bool is_final) {
  std::vector<ReplyEvent> events;
  std::string_view rest = unread_;
  if (may_open_) {
    if (rest.starts_with(kThinkOpener)) {
      rest.remove_prefix(kThinkOpener.size());
      is_reasoning_ = true;
    } else if (kThinkOpener.starts_with(rest) && !is_final) {
      return events;
    }
    may_open_ = false;
  }
  if (const size_t closer = is_reasoning_ ? rest.find(kThinkCloser) : rest.npos; closer != rest.npos) {
    emit(rest.substr(0, closer), events);
    rest.remove_prefix(closer + kThinkCloser.size());
    is_reasoning_ = false;
    has_text_ = false;
    whitespace_.clear();
  }
  const size_t held = is_reasoning_ && !is_final ? measure_partial_tag(rest, kThinkCloser) : 0;
  emit(rest.substr(0, rest.size() - held), events);
  unread_.erase(0, unread_.size() - held);
  return events;
}

void ReplyParser::emit(std::string_view text, std::vector<ReplyEvent>& events) {
  if (!has_text_) text.remove_prefix(std::min(text.find_first_not_of('\n'), text.size()));
  has_text_ = has_text_ || !text.empty();
  const size_t end = text.find_last_not_of(" \t\n\v\f\r") + 1;
  if (end != 0) {
    whitespace_ += text.substr(0, end);
    events.push_back(
        {is_reasoning_ ? ReplyEvent::Kind::kReasoning : ReplyEvent::Kind::kContent, whitespace_});
    whitespace_.clear();
  }
  whitespace_ += text.substr(end);
}

}  // namespace qwick
