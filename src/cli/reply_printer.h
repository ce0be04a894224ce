#pragma once

#include <optional>
#include <string_view>

#include "chat/reply_parser.h"

namespace qwick {

// Prints one reply as it arrives. On a terminal the reasoning is dimmed; otherwise it goes to standard error,
// so that standard output holds the answers alone. Control characters are shown, never obeyed.
class ReplyPrinter {
 public:
  void print(const ReplyEvent& event);
  // Ends the reply's last line.
  void finish();
  // A remark of the program's own, on a line of standard error.
  static void print_note(std::string_view note);

 private:
  std::optional<ReplyEvent::Kind> last_kind_;
};

}  // namespace qwick
