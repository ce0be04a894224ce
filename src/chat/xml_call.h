#pragma once

#include "chat/json_schema.h"
#include "chat/markup.h"
#include "chat/tool_set.h"

namespace qwick {

// Turns one bare value into JSON of a type that its schema allows, or else into a string.
class ValueWriter {
 public:
  // With a strict tool's `parameters`, what could be a string converts only into a value that they allow.
  explicit ValueWriter(ValueRule rule = {}, const jinja::Value* parameters = nullptr)
      : rule_(std::move(rule)), parameters_(parameters) {}

  // A string goes out as it comes; whatever may prove to be something else waits for `finish`.
  void push(std::string_view text, std::string& json);
  void finish(std::string& json);

 private:
  bool may_convert();
  bool fits_only_as_string(std::string_view converted) const;

  ValueRule rule_;
  const jinja::Value* parameters_;
  bool has_begun_ = false;
  bool is_string_ = false;  // its opening quote has gone out
  std::string held_;
  size_t num_leading_blanks_ = 0;
};

// Reads <function=NAME><parameter=KEY>VALUE</parameter>...</function>.
class XmlCall {
 public:
  // It starts after <tool_call> if `is_wrapped`, and else after <function=.
  XmlCall(const ToolSet& tools, bool is_wrapped)
      : tools_(&tools), is_wrapped_(is_wrapped), place_(is_wrapped ? Place::kWrapper : Place::kName) {}

  // Takes what it can from `rest`, and leaves at most a tag's length unless the call is over.
  CallStatus read(std::string_view& rest, std::vector<Piece>& pieces);

 private:
  enum class Place { kWrapper, kName, kAfterName, kKey, kValue, kAfterCloser };
  enum class Step { kMoved, kWaits, kEnded, kBroken };

  Step read_name(std::string_view& rest, std::string& json);
  Step read_value(std::string_view& rest, std::string& json);
  Step read_next_tag(std::string_view& rest, std::string& json, std::vector<Piece>& pieces);

  const ToolSet* tools_;
  bool is_wrapped_;
  Place place_;
  std::string name_;
  ValueWriter value_;
  // A strict tool's array or object is sure to be JSON, and so a tag inside one of its strings is data.
  bool is_json_ = false;
  bool is_in_quotes_ = false;
  bool is_escaped_ = false;
  std::string closer_;  // a </parameter> and the blanks after it, which may yet be part of the value
};

}  // namespace qwick
