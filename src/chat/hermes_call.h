#pragma once

#include "chat/markup.h"

namespace qwick {

// Reads {"name": ..., "arguments": {...}}, starting after <tool_call>. The arguments stream if the name comes
// first. A control character in a string, which models write for a newline, is escaped.
class HermesCall {
 public:
  // Takes all of `rest` unless the call is over.
  CallStatus read(std::string_view& rest, std::vector<Piece>& pieces);

 private:
  void read_in_string(char byte);
  void read_between_strings(char byte, std::vector<Piece>& pieces);
  CallStatus end(std::vector<Piece>& pieces);

  std::string json_;
  int depth_ = 0;
  bool is_in_string_ = false;
  bool is_escaped_ = false;
  size_t string_begin_ = 0;

  // Of the outer object.
  bool expects_key_ = true;
  std::string key_;
  std::string name_;
  size_t arguments_begin_ = 0;  // both are offsets in json_, and 0 until known
  size_t arguments_end_ = 0;    // at the closing brace
  size_t sent_end_ = 0;         // 0 until the call has started
};

}  // namespace qwick
