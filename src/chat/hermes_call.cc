#include "chat/hermes_call.h"

#include <utility>

#include "base/error.h"
#include "chat/json_schema.h"

namespace qwick {
namespace {

// Undefined if malformed.
jinja::Value try_parse(std::string_view json) {
  try {
    return jinja::parse_json(json);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

CallStatus HermesCall::read(std::string_view& rest, std::vector<Piece>& pieces) {
  if (json_.empty()) take_blanks(rest);
  for (; !rest.empty(); rest.remove_prefix(1)) {
    const char byte = rest[0];
    if (is_in_string_) {
      read_in_string(byte);
      continue;
    }
    if (byte == '<' || (json_.empty() && byte != '{')) return CallStatus::kBroken;
    read_between_strings(byte, pieces);
    if (depth_ != 0) continue;
    rest.remove_prefix(1);
    return end(pieces);
  }
  if (sent_end_ != 0) {
    // The closing brace waits until the whole call has proved sound.
    const size_t begin = std::exchange(sent_end_, arguments_end_ != 0 ? arguments_end_ : json_.size());
    add_piece(pieces, Piece::Kind::kArguments, std::string_view(json_).substr(begin, sent_end_ - begin));
  }
  return CallStatus::kOpen;
}

void HermesCall::read_in_string(char byte) {
  if (static_cast<unsigned char>(byte) < 0x20 && !is_escaped_) return append_json_escaped(json_, {&byte, 1});
  json_ += byte;
  if (std::exchange(is_escaped_, false)) return;
  is_escaped_ = byte == '\\';
  is_in_string_ = byte != '"';
  if (is_in_string_ || depth_ != 1 || !(expects_key_ || (key_ == "name" && name_.empty()))) return;
  const jinja::Value text = try_parse(std::string_view(json_).substr(string_begin_));
  (expects_key_ ? key_ : name_) = text.is<jinja::Text>() ? text.as_text().view() : "";
}

void HermesCall::read_between_strings(char byte, std::vector<Piece>& pieces) {
  const size_t offset = json_.size();
  json_ += byte;
  if (byte == '"') {
    is_in_string_ = true;
    string_begin_ = offset;
  } else if (byte == '{' || byte == '[') {
    if (++depth_ != 2 || byte != '{' || key_ != "arguments" || arguments_begin_ != 0) return;
    arguments_begin_ = offset;
    if (name_.empty()) return;
    pieces.push_back({Piece::Kind::kCallStart, name_});
    sent_end_ = offset;
  } else if (byte == '}' || byte == ']') {
    if (--depth_ == 1 && arguments_begin_ != 0 && arguments_end_ == 0) arguments_end_ = offset;
  } else if (depth_ == 1 && (byte == ',' || byte == ':')) {
    expects_key_ = byte == ',';
  }
}

CallStatus HermesCall::end(std::vector<Piece>& pieces) {
  const jinja::Value call = arguments_begin_ != 0 ? check_json(json_) : try_parse(json_);
  if (call.get_dict() == nullptr || name_.empty()) return CallStatus::kBroken;
  const jinja::Value* given = find_member(call, "arguments");
  std::string_view arguments = "{}";
  if (arguments_begin_ != 0) {
    const size_t begin = std::max(arguments_begin_, sent_end_);
    arguments = std::string_view(json_).substr(begin, arguments_end_ + 1 - begin);
  } else if (given != nullptr && !given->is<jinja::None>()) {
    // Models that have seen OpenAI's form put the object in a string.
    arguments = member_text(call, "arguments");
    if (!arguments.starts_with('{') || check_json(arguments).get_dict() == nullptr)
      return CallStatus::kBroken;
  } else if (given == nullptr && call.get_dict()->entries().size() > 1) {
    return CallStatus::kBroken;  // the arguments are somewhere else, and must not be lost
  }
  if (sent_end_ == 0) pieces.push_back({Piece::Kind::kCallStart, name_});
  add_piece(pieces, Piece::Kind::kArguments, arguments);
  return CallStatus::kEnded;
}

}  // namespace qwick
