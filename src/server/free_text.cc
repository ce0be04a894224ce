#include "server/free_text.h"

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "server/json_writer.h"

namespace qwick {
namespace {

constexpr std::string_view kParameter = "input";

// The bytes of the escape at the start of `text`, which may be more than have come. A surrogate pair is one.
size_t escape_size(std::string_view text) {
  if (!text.starts_with("\\u")) return 2;
  const bool is_pair = text.size() >= 4 && (text[2] == 'd' || text[2] == 'D') &&
                       std::string_view("89abAB").find(text[3]) != std::string_view::npos;
  return is_pair ? 12 : 6;
}

}  // namespace

std::string free_text_schema(std::string_view description) {
  std::string schema;
  JsonWriter json(schema);
  json.begin_object().key("type").string("object").key("properties").begin_object();
  json.key(kParameter).begin_object().key("type").string("string").key("description").string(description);
  json.end_object().end_object().key("required").begin_array().string(kParameter).end_array().end_object();
  return schema;
}

std::string free_text_arguments(std::string_view text) {
  std::string arguments;
  JsonWriter(arguments).begin_object().key(kParameter).string(text).end_object();
  return arguments;
}

std::string FreeTextReader::read(std::string_view arguments) {
  std::string escaped;
  while (position_ < arguments.size() && num_quotes_ < 4 && !has_other_value_) {
    const std::string_view rest = arguments.substr(position_);
    const size_t size = rest.front() == '\\' ? escape_size(rest) : 1;
    if (size > rest.size()) break;
    position_ += size;
    if (rest.front() == '"') {
      ++num_quotes_;
    } else if (num_quotes_ == 2) {
      has_other_value_ = std::string_view(": \t\r\n").find(rest.front()) == std::string_view::npos;
    } else if (num_quotes_ == 3) {
      escaped += rest.substr(0, size);
    }
  }
  const Json text = Json::parse('"' + escaped + '"', nullptr, false);
  return text.is_string() ? text.get<std::string>() : escaped;
}

std::string read_free_text(std::string_view arguments) {
  FreeTextReader reader;
  const std::string text = reader.read(arguments);
  return reader.has_text() ? text : std::string(arguments);
}

}  // namespace qwick
