#include "chat/call_scanner.h"

#include <utility>

namespace qwick {

void CodeTracker::push(char byte) {
  if (byte != run_byte_) end_run();
  is_at_line_start_ = byte == '\n';
  if (byte == '`' || byte == '~') {
    run_byte_ = byte;
    ++run_size_;
  } else if (byte == '\n') {
    if (is_on_closing_line_) fence_size_ = 0;
    is_on_opening_line_ = is_on_closing_line_ = false;
    inline_size_ = 0;
    is_line_blank_ = true;
  } else if (kBlanks.find(byte) == kBlanks.npos) {
    is_line_blank_ = is_on_closing_line_ = false;
  }
}

bool CodeTracker::hides_tag() const {
  CodeTracker next = *this;
  next.end_run();
  return next.inline_size_ != 0 || (next.fence_size_ != 0 && !next.is_on_closing_line_);
}

void CodeTracker::end_run() {
  const size_t size = std::exchange(run_size_, 0);
  if (size == 0) return;
  const bool leads_line = std::exchange(is_line_blank_, false);
  if (is_on_opening_line_ && run_byte_ == '`' && fence_byte_ == '`') {
    // A fence has no backtick after its opening ones, so those began inline code.
    inline_size_ = std::exchange(fence_size_, 0);
    is_on_opening_line_ = false;
  }
  if (fence_size_ != 0) {
    is_on_closing_line_ = leads_line && run_byte_ == fence_byte_ && size >= fence_size_;
  } else if (leads_line && size >= 3) {
    fence_byte_ = run_byte_;
    fence_size_ = size;
    is_on_opening_line_ = true;
  } else if (run_byte_ == '`' && (inline_size_ == 0 || inline_size_ == size)) {
    inline_size_ = size - inline_size_;
  }
}

void CallScanner::push(std::string_view text, std::vector<Piece>& pieces) {
  unread_ += text;
  std::string_view rest = unread_;
  for (bool goes_on = true; goes_on;) {
    goes_on = std::holds_alternative<Prose>(place_)       ? read_prose(rest, pieces)
              : std::holds_alternative<AfterCall>(place_) ? read_closer(rest, pieces)
                                                          : read_call(rest, pieces);
  }
  unread_.erase(0, unread_.size() - rest.size());
}

void CallScanner::finish(bool is_cut_short, std::vector<Piece>& pieces) {
  drop_call(pieces);
  const bool is_left_out = is_cut_short && !std::holds_alternative<Prose>(place_);
  if (!is_cut_short && !std::holds_alternative<Prose>(place_) &&
      (is_wrapped_ || std::holds_alternative<AfterCall>(place_)))
    ++num_recoveries_;
  add_piece(pieces, is_left_out ? Piece::Kind::kMarkup : Piece::Kind::kText,
            std::exchange(markup_, {}) + std::exchange(unread_, {}));
  place_ = Prose();
}

bool CallScanner::read_prose(std::string_view& rest, std::vector<Piece>& pieces) {
  add_text(take(rest, tools_ != nullptr ? rest.find('<') : rest.npos), pieces);
  if (rest.empty()) return false;
  if (tools_ != nullptr && !code_.hides_tag()) {
    const bool may_be_bare = format_ == CallFormat::kXml && code_.is_at_line_start();
    if (may_become(rest, kCallOpener) || (may_be_bare && may_become(rest, kFunctionOpener))) return false;
    const bool is_wrapped = take_tag(rest, kCallOpener);
    if (is_wrapped || (may_be_bare && take_tag(rest, kFunctionOpener))) {
      is_wrapped_ = is_wrapped;
      markup_ = is_wrapped ? kCallOpener : kFunctionOpener;
      if (format_ == CallFormat::kXml) {
        place_ = XmlCall(*tools_, is_wrapped);
      } else {
        place_ = HermesCall();
      }
      return true;
    }
  }
  add_text(take(rest, 1), pieces);
  return true;
}

bool CallScanner::read_call(std::string_view& rest, std::vector<Piece>& pieces) {
  const std::string_view before = rest;
  const size_t num_pieces = pieces.size();
  auto* xml = std::get_if<XmlCall>(&place_);
  const CallStatus status =
      xml != nullptr ? xml->read(rest, pieces) : std::get<HermesCall>(place_).read(rest, pieces);
  markup_ += before.substr(0, before.size() - rest.size());
  has_started_call_ = has_started_call_ || pieces.size() > num_pieces;
  if (status == CallStatus::kOpen) return false;
  if (status == CallStatus::kBroken) {
    if (is_wrapped_) ++num_recoveries_;
    drop_call(pieces);
    place_ = Prose();
    add_text(std::exchange(markup_, {}), pieces);
    return true;
  }
  has_started_call_ = false;
  pieces.push_back({Piece::Kind::kCallEnd, ""});
  pieces.push_back({Piece::Kind::kMarkup, std::exchange(markup_, {})});
  code_ = CodeTracker();
  place_ = AfterCall();
  return true;
}

bool CallScanner::read_closer(std::string_view& rest, std::vector<Piece>& pieces) {
  markup_ += take_blanks(rest);
  if (may_become(rest, kCallCloser)) return false;
  place_ = Prose();
  const bool is_closed = take_tag(rest, kCallCloser);
  if (!is_wrapped_ || !is_closed) ++num_recoveries_;
  if (is_closed) {
    add_piece(pieces, Piece::Kind::kMarkup, std::exchange(markup_, {}).append(kCallCloser));
  } else {
    add_text(std::exchange(markup_, {}), pieces);
  }
  return true;
}

void CallScanner::add_text(std::string_view text, std::vector<Piece>& pieces) {
  add_piece(pieces, Piece::Kind::kText, text);
  if (stops_at_text_ && !is_blank(text)) tools_ = nullptr;
  if (tools_ == nullptr) return;
  for (const char byte : text) code_.push(byte);
}

void CallScanner::drop_call(std::vector<Piece>& pieces) {
  if (std::exchange(has_started_call_, false)) pieces.push_back({Piece::Kind::kCallDropped, ""});
}

}  // namespace qwick
