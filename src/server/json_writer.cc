#include "server/json_writer.h"

#include <fmt/format.h>
#include <utf8proc.h>

#include <array>
#include <charconv>

namespace qwick {
namespace {

template <typename Number>
JsonWriter& write_number(JsonWriter& json, Number value) {
  std::array<char, 32> digits{};
  return json.raw({digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr});
}

}  // namespace

JsonWriter& JsonWriter::raw(std::string_view json) {
  if (json.empty()) return *this;
  // A space is what ends an event's "data: ".
  if (!out_.empty() && std::string_view("{[: ").find(out_.back()) == std::string_view::npos) out_ += ',';
  out_ += json;
  return *this;
}

JsonWriter& JsonWriter::integer(int64_t value) { return write_number(*this, value); }

JsonWriter& JsonWriter::number(float value) { return write_number(*this, value); }

JsonWriter& JsonWriter::string(std::string_view text) {
  raw("\"");
  while (!text.empty()) {
    utf8proc_int32_t code = 0;
    const auto size =
        utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
    if (size < 0) {
      out_ += "\uFFFD";
    } else if (code == '"' || code == '\\') {
      out_ += {'\\', text.front()};
    } else if (code == '\n') {
      out_ += "\\n";
    } else if (code < ' ' || code == 0x85 || code == 0x2028 || code == 0x2029) {
      // Some clients end a stream's line at those last three too.
      fmt::format_to(std::back_inserter(out_), "\\u{:04x}", code);
    } else {
      out_ += text.substr(0, size);
    }
    text.remove_prefix(size < 0 ? 1 : size);
  }
  return close('"');
}

}  // namespace qwick
