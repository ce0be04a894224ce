#pragma once

#include <variant>

#include "chat/hermes_call.h"
#include "chat/reply_parser.h"
#include "chat/xml_call.h"

namespace qwick {

// Follows Markdown's code fences and inline code, a byte at a time.
class CodeTracker {
 public:
  void push(char byte);

  // Whether a tag that comes next is code.
  bool hides_tag() const;
  bool is_at_line_start() const { return is_at_line_start_; }

 private:
  void end_run();

  bool is_at_line_start_ = true;
  bool is_line_blank_ = true;  // before the run
  char run_byte_ = 0;          // a run of backticks or tildes
  size_t run_size_ = 0;
  size_t inline_size_ = 0;  // of the run that opened inline code on this line
  char fence_byte_ = 0;
  size_t fence_size_ = 0;
  bool is_on_opening_line_ = false;
  bool is_on_closing_line_ = false;
};

// Finds the calls in the reasoning, or in what follows it.
class CallScanner {
 public:
  // With `stops_at_text`, nothing after the first text that is not blank is a call.
  CallScanner(const ReplyRules& rules, bool stops_at_text)
      : tools_(rules.tools), format_(rules.call_format), stops_at_text_(stops_at_text) {}

  void push(std::string_view text, std::vector<Piece>& pieces);
  void finish(bool is_cut_short, std::vector<Piece>& pieces);

  // Calls that lacked a tag of their wrapper, or that were too broken to be anything but text.
  int num_recoveries() const { return num_recoveries_; }

 private:
  struct Prose {};
  struct AfterCall {};

  // Each returns whether there is more to do with `rest`.
  bool read_prose(std::string_view& rest, std::vector<Piece>& pieces);
  bool read_call(std::string_view& rest, std::vector<Piece>& pieces);
  bool read_closer(std::string_view& rest, std::vector<Piece>& pieces);
  void add_text(std::string_view text, std::vector<Piece>& pieces);
  void drop_call(std::vector<Piece>& pieces);

  std::shared_ptr<const ToolSet> tools_;  // null once no call can come
  CallFormat format_;
  bool stops_at_text_;
  CodeTracker code_;
  std::variant<Prose, XmlCall, HermesCall, AfterCall> place_;
  bool has_started_call_ = false;
  bool is_wrapped_ = false;  // the last call
  int num_recoveries_ = 0;
  std::string markup_;  // read, but not yet known to be a call's
  std::string unread_;
};

}  // namespace qwick
