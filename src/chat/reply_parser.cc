#include "chat/reply_parser.h"

#include <optional>
#include <utility>

#include "chat/call_scanner.h"

namespace qwick {
namespace {

using Kind = ReplyEvent::Kind;

constexpr size_t kAllNewlines = std::string::npos;

// Takes the leading newlines and the trailing whitespace off text that comes in parts.
class Trimmer {
 public:
  Trimmer(size_t max_newlines, bool keeps_end) : newlines_left_(max_newlines), keeps_end_(keeps_end) {}

  std::string push(std::string_view text) {
    newlines_left_ -= take(text, std::min(text.find_first_not_of('\n'), newlines_left_)).size();
    if (!text.empty()) newlines_left_ = 0;
    const size_t end = keeps_end_ && has_text_ ? text.size() : text.find_last_not_of(kBlanks) + 1;
    if (end == 0) {
      blanks_ += text;
      return "";
    }
    has_text_ = true;
    blanks_before_call_.reset();
    std::string result = std::exchange(blanks_, {}).append(take(text, keeps_end_ ? text.size() : end));
    blanks_ = text;
    return result;
  }

  // Blank text between calls is dropped.
  void pass_call() {
    blanks_.resize(blanks_before_call_.value_or(blanks_.size()));
    blanks_before_call_ = blanks_.size();
  }

  std::string finish() { return keeps_end_ && !blanks_before_call_ ? std::exchange(blanks_, {}) : ""; }

 private:
  size_t newlines_left_;
  bool keeps_end_;
  bool has_text_ = false;
  std::string blanks_;                        // these go out only if text follows
  std::optional<size_t> blanks_before_call_;  // set if no text has followed the last call
};

}  // namespace

class ReplyParser::State {
 public:
  State(ThinkBlock start, const ReplyRules& rules)
      : is_reasoning(start == ThinkBlock::kOpen),
        may_open_(start != ThinkBlock::kClosed),
        allows_parallel_calls_(rules.allows_parallel_calls),
        reasoning_scanner_(rules.rescues_calls ? rules : ReplyRules(), /*stops_at_text=*/false),
        content_scanner_(rules, /*stops_at_text=*/rules.has_format),
        reasoning_(rules.continues ? 0 : kAllNewlines, /*keeps_end=*/false),
        content_(rules.has_format                   ? rules.format_newlines
                 : rules.continues && !is_reasoning ? 0
                                                    : kAllNewlines,
                 /*keeps_end=*/rules.has_format) {}

  std::vector<ReplyEvent> push(std::string_view text) {
    if (is_complete) return {};
    unread_ += text;
    split(/*is_final=*/false);
    return std::exchange(events_, {});
  }

  std::vector<ReplyEvent> finish(bool is_cut_short) {
    if (is_complete) return {};
    split(/*is_final=*/true);
    std::vector<Piece> pieces;
    (is_reasoning ? reasoning_scanner_ : content_scanner_).finish(is_cut_short, pieces);
    is_reasoning ? sort_reasoning(pieces) : sort_content(pieces);
    settle_drafts(/*are_calls=*/!is_cut_short);
    emit(Kind::kContent, content_.finish());
    return std::exchange(events_, {});
  }

  int num_recoveries() const { return num_rescued_ + content_scanner_.num_recoveries(); }

  bool is_reasoning;
  int num_calls = 0;
  bool is_complete = false;

 private:
  void split(bool is_final) {
    std::string_view rest = unread_;
    if (may_open_) {
      if (may_become(rest, kThinkOpener) && !is_final) return;
      is_reasoning = take_tag(rest, kThinkOpener) || is_reasoning;
      may_open_ = false;
    }
    std::vector<Piece> pieces;
    if (is_reasoning) {
      const size_t held = is_final ? 0 : measure_partial_tag(rest, kThinkCloser);
      reasoning_scanner_.push(take(rest, std::min(rest.find(kThinkCloser), rest.size() - held)), pieces);
      is_reasoning = !take_tag(rest, kThinkCloser);
      if (!is_reasoning) reasoning_scanner_.finish(/*is_cut_short=*/false, pieces);
      sort_reasoning(pieces);
      pieces.clear();
    }
    if (!is_reasoning) {
      content_scanner_.push(take(rest, rest.size()), pieces);
      sort_content(pieces);
    }
    unread_.erase(0, unread_.size() - rest.size());
  }

  void sort_reasoning(std::vector<Piece>& pieces) {
    for (Piece& piece : pieces) {
      if (piece.kind != Piece::Kind::kText && piece.kind != Piece::Kind::kMarkup) {
        drafts_.push_back(std::move(piece));
        continue;
      }
      draft_text_ += piece.text;
      if (piece.kind == Piece::Kind::kText && (drafts_.empty() || !is_blank(piece.text)))
        settle_drafts(/*are_calls=*/false);
    }
  }

  void sort_content(std::vector<Piece>& pieces) {
    for (Piece& piece : pieces) {
      if (!drafts_.empty() && piece.kind == Piece::Kind::kText && !is_blank(piece.text))
        settle_drafts(/*are_calls=*/false);
      if (drafts_.empty()) {
        send(piece);
      } else {
        after_drafts_.push_back(std::move(piece));
      }
    }
  }

  void settle_drafts(bool are_calls) {
    if (are_calls) {
      const int num_before = num_calls;
      for (Piece& piece : drafts_) send(piece);
      num_rescued_ += num_calls - num_before;
    } else {
      emit(Kind::kReasoning, reasoning_.push(draft_text_));
    }
    for (Piece& piece : after_drafts_) send(piece);
    drafts_.clear();
    draft_text_.clear();
    after_drafts_.clear();
  }

  void send(Piece& piece) {
    if (piece.kind == Piece::Kind::kCallStart && num_calls > 0 && !allows_parallel_calls_) is_complete = true;
    if (is_complete) return;
    switch (piece.kind) {
      case Piece::Kind::kText: return emit(Kind::kContent, content_.push(piece.text));
      case Piece::Kind::kMarkup: return content_.pass_call();
      case Piece::Kind::kCallStart: return emit(Kind::kCallStart, std::move(piece.text));
      case Piece::Kind::kArguments: return emit(Kind::kArguments, std::move(piece.text));
      case Piece::Kind::kCallEnd: ++num_calls; return events_.push_back({Kind::kCallEnd, ""});
      case Piece::Kind::kCallDropped: return events_.push_back({Kind::kCallDropped, ""});
    }
  }

  void emit(Kind kind, std::string text) {
    if (!text.empty()) events_.push_back({kind, std::move(text)});
  }

  bool may_open_;  // an opening tag counts only at the very start
  bool allows_parallel_calls_;
  std::string unread_;  // the start of what may be a think tag
  CallScanner reasoning_scanner_;
  CallScanner content_scanner_;
  Trimmer reasoning_;
  Trimmer content_;

  // Calls in the reasoning count only if the turn ends with no text after them. Until then all else waits.
  std::vector<Piece> drafts_;
  std::string draft_text_;
  std::vector<Piece> after_drafts_;
  int num_rescued_ = 0;

  std::vector<ReplyEvent> events_;
};

ReplyParser::ReplyParser(ThinkBlock start, const ReplyRules& rules)
    : state_(std::make_unique<State>(start, rules)) {}
ReplyParser::ReplyParser(const ReplyParser& other) : state_(std::make_unique<State>(*other.state_)) {}
ReplyParser::~ReplyParser() = default;

std::vector<ReplyEvent> ReplyParser::push(std::string_view text) { return state_->push(text); }
std::vector<ReplyEvent> ReplyParser::finish(bool is_cut_short) { return state_->finish(is_cut_short); }
bool ReplyParser::is_reasoning() const { return state_->is_reasoning; }
int ReplyParser::num_calls() const { return state_->num_calls; }
int ReplyParser::num_recoveries() const { return state_->num_recoveries(); }
bool ReplyParser::is_complete() const { return state_->is_complete; }

}  // namespace qwick
