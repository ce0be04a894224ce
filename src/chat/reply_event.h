#pragma once

#include <string>

namespace qwick {

// A call is kCallStart, any number of kArguments, and then kCallEnd or kCallDropped, with nothing between.
// All reasoning comes first; content may come before, between and after calls.
struct ReplyEvent {
  enum class Kind {
    kReasoning,
    kContent,
    kCallStart,    // the text is the tool's whole name
    kArguments,    // the next part of a JSON object's text, which parses only once kCallEnd is next
    kCallEnd,      // no text
    kCallDropped,  // no text; the call was cut short or malformed, and counts as absent
  };
  Kind kind;
  std::string text;  // whole UTF-8 characters, if the parser was given such
};

}  // namespace qwick
