#pragma once

// A custom tool takes free text. The model sees it as a function with one string parameter.

#include <string>
#include <string_view>

namespace qwick {

std::string free_text_schema(std::string_view description);
std::string free_text_arguments(std::string_view text);

// The text in a call's arguments: the first value, whatever the model has named it, as it can be decoded.
class FreeTextReader {
 public:
  // `arguments` is a JSON object's text so far. Returns what is new since the last call.
  std::string read(std::string_view arguments);
  bool has_text() const { return num_quotes_ >= 3; }

 private:
  size_t position_ = 0;
  int num_quotes_ = 0;  // passed so far: the value lies between the third and the fourth
  bool has_other_value_ = false;
};

// All of the text. Arguments that do not begin with a string are passed on as they are, for the client to
// refuse.
std::string read_free_text(std::string_view arguments);

}  // namespace qwick
