#include "chat/xml_call.h"

#include <cmath>
#include <optional>
#include <utility>

#include "base/error.h"
#include "chat/schema_check.h"

namespace qwick {
namespace {

struct Word {
  std::string_view text;
  std::string_view json;
  JsonTypes type;
};

// Qwen3.5's template writes Python's spellings.
constexpr Word kWords[] = {{"true", "true", kJsonBoolean},   {"True", "true", kJsonBoolean},
                           {"false", "false", kJsonBoolean}, {"False", "false", kJsonBoolean},
                           {"null", "null", kJsonNull},      {"None", "null", kJsonNull}};

// The types other than words and strings that may start with this byte.
JsonTypes types_starting(char byte) {
  if (byte == '-' || (byte >= '0' && byte <= '9')) return kJsonNumber;
  if (byte == '[') return kJsonArray;
  return byte == '{' ? JsonTypes{kJsonObject} : 0;
}

// The JSON is the model's own text, so that a number keeps every digit.
std::optional<std::string_view> convert(std::string_view value, const ValueRule& rule) {
  if (std::ranges::find(rule.listed_strings, value) != rule.listed_strings.end()) return std::nullopt;
  const JsonTypes types = rule.types;
  const bool may_be_string = (types & kJsonString) != 0;
  std::string_view text = value;
  take_blanks(text);
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  for (const Word& word : kWords) {
    if ((types & word.type) != 0 && (may_be_string ? value : text) == word.text) return word.json;
  }
  if (text.empty() || (types & types_starting(text[0])) == 0) return std::nullopt;
  const jinja::Value parsed = check_json(text);
  if (parsed.is<jinja::Undefined>()) return std::nullopt;
  const auto* number = parsed.get<double>();
  const bool is_whole = !may_be_string && number != nullptr && *number == std::trunc(*number);
  return (types & (is_whole ? kJsonNumber : type_of(parsed))) != 0 ? std::optional(text) : std::nullopt;
}

}  // namespace

void ValueWriter::push(std::string_view text, std::string& json) {
  if (text.empty()) return;
  if (!std::exchange(has_begun_, true)) take_tag(text, "\n");
  held_ += text;
  if (!is_string_) {
    if (may_convert()) return;
    is_string_ = true;
    json += '"';
  }
  const size_t size = held_.size() - (held_.ends_with('\n') ? 1 : 0);
  append_json_escaped(json, std::string_view(held_).substr(0, size));
  held_.erase(0, size);
}

void ValueWriter::finish(std::string& json) {
  if (held_.ends_with('\n')) held_.pop_back();
  const auto converted = is_string_ ? std::nullopt : convert(held_, rule_);
  if (converted && !fits_only_as_string(*converted)) {
    json += *converted;
    return;
  }
  if (!is_string_) json += '"';
  append_json_escaped(json, held_);
  json += '"';
}

bool ValueWriter::fits_only_as_string(std::string_view converted) const {
  if (parameters_ == nullptr || (rule_.types & kJsonString) == 0) return false;
  const auto fits = [&](std::string_view json) {
    try {
      SchemaChecker checker(*parameters_);
      const jinja::Value value = jinja::parse_json(json);
      return std::ranges::all_of(rule_.schemas, [&](const auto& part) { return checker.fits(value, part); });
    } catch (const Error&) {
      return false;
    }
  };
  return !fits(converted) && fits(quote_json(held_));
}

bool ValueWriter::may_convert() {
  if (rule_.types == kJsonString) return false;
  num_leading_blanks_ = std::min(held_.find_first_not_of(kBlanks, num_leading_blanks_), held_.size());
  const std::string_view text = std::string_view(held_).substr(num_leading_blanks_);
  if (text.empty() || (rule_.types & types_starting(text[0])) != 0) return true;
  return std::ranges::any_of(kWords, [&](const Word& word) {
    return (rule_.types & word.type) != 0 && word.text.starts_with(text.substr(0, word.text.size()));
  });
}

CallStatus XmlCall::read(std::string_view& rest, std::vector<Piece>& pieces) {
  std::string json;
  Step step = Step::kMoved;
  while (step == Step::kMoved) {
    switch (place_) {
      case Place::kWrapper:
        take_blanks(rest);
        if (take_tag(rest, kFunctionOpener)) {
          place_ = Place::kName;
        } else {
          step = may_become(rest, kFunctionOpener) ? Step::kWaits : Step::kBroken;
        }
        break;
      case Place::kName:
      case Place::kKey: step = read_name(rest, json); break;
      case Place::kValue: step = read_value(rest, json); break;
      case Place::kAfterName:
      case Place::kAfterCloser: step = read_next_tag(rest, json, pieces); break;
    }
  }
  add_piece(pieces, Piece::Kind::kArguments, json);
  if (step == Step::kWaits) return CallStatus::kOpen;
  return step == Step::kEnded ? CallStatus::kEnded : CallStatus::kBroken;
}

XmlCall::Step XmlCall::read_name(std::string_view& rest, std::string& json) {
  const size_t end = rest.substr(0, kMaxNameSize + 1).find_first_of(">\n");
  if (end == rest.npos) return rest.size() > kMaxNameSize ? Step::kBroken : Step::kWaits;
  if (end == 0 || rest[end] != '>') return Step::kBroken;
  const std::string_view name = take(rest, end + 1).substr(0, end);
  if (place_ == Place::kName) {
    name_ = name;
    place_ = Place::kAfterName;
    return is_wrapped_ || tools_->find(name) != nullptr ? Step::kMoved : Step::kBroken;
  }
  const Tool* tool = tools_->find(name_);
  ValueRule rule = tool != nullptr ? find_property_rule(tool->parameters, name) : ValueRule();
  const bool is_strict = tool != nullptr && tool->is_strict;
  is_json_ = is_strict && (rule.types & kJsonString) == 0;
  value_ = ValueWriter(std::move(rule), is_strict ? &tool->parameters : nullptr);
  json += quote_json(name) + ": ";
  place_ = Place::kValue;
  return Step::kMoved;
}

XmlCall::Step XmlCall::read_value(std::string_view& rest, std::string& json) {
  const size_t end = rest.find(kParameterCloser);
  const std::string_view text =
      take(rest, end != rest.npos ? end : rest.size() - measure_partial_tag(rest, kParameterCloser));
  value_.push(text, json);
  for (const char byte : is_json_ ? text : "") {
    if (std::exchange(is_escaped_, false)) continue;
    is_escaped_ = byte == '\\';
    is_in_quotes_ = is_in_quotes_ != (byte == '"');
  }
  if (!take_tag(rest, kParameterCloser)) return Step::kWaits;
  if (is_in_quotes_) {
    value_.push(kParameterCloser, json);
    return Step::kMoved;
  }
  closer_ = kParameterCloser;
  place_ = Place::kAfterCloser;
  return Step::kMoved;
}

XmlCall::Step XmlCall::read_next_tag(std::string_view& rest, std::string& json, std::vector<Piece>& pieces) {
  const bool is_first = place_ == Place::kAfterName;
  closer_ += take_blanks(rest);
  if (may_become(rest, kParameterOpener) || may_become(rest, kFunctionCloser)) return Step::kWaits;
  const bool is_last = take_tag(rest, kFunctionCloser);
  if (!is_last && !take_tag(rest, kParameterOpener)) {
    if (is_first) return Step::kBroken;
    value_.push(closer_, json);
    place_ = Place::kValue;
    return Step::kMoved;
  }
  if (is_first) {
    pieces.push_back({Piece::Kind::kCallStart, name_});
    json += '{';
  } else {
    value_.finish(json);
    if (!is_last) json += ", ";
  }
  if (is_last) json += '}';
  place_ = Place::kKey;
  return is_last ? Step::kEnded : Step::kMoved;
}

}  // namespace qwick
