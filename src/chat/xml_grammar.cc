#include "chat/xml_grammar.h"

#include <map>
#include <set>

#include "chat/markup.h"
#include "chat/schema_pattern.h"
#include "chat/structural_tag.h"

namespace qwick {
namespace {

using jinja::Value;

constexpr std::string_view kBlankClass = R"( \t\n\x0b\x0c\r)";

// xgrammar's own formats come only inside quotes.
std::string_view find_format_pattern(std::string_view format) {
  static const std::string kDate = R"(\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01]))";
  static const std::string kTime = R"(([01]\d|2[0-3])(:[0-5]\d){2}(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
  static const std::string kHost = R"([a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*)";
  static const std::string kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  static const std::map<std::string_view, std::string> kPatterns = {
      {"date", kDate},
      {"time", kTime},
      {"date-time", kDate + "T" + kTime},
      {"hostname", kHost},
      {"email", R"([\w%+'-]+(\.[\w%+'-]+)*@)" + kHost},
      {"ipv4", kOctet + R"((\.)" + kOctet + "){3}"},
      {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"}};
  const auto found = kPatterns.find(format);
  return found != kPatterns.end() ? found->second : std::string_view();
}

// Matches starts of </parameter> that lead nowhere.
std::string write_false_starts() {
  std::string pattern;
  for (const char byte : kParameterCloser.substr(0, kParameterCloser.size() - 1)) pattern += {'(', byte};
  for (size_t i = 2; i < kParameterCloser.size(); ++i) pattern += ")?";
  return pattern + ")*";
}

// Matches from the '<' of something that is none of the tags, up to the first byte that shows it.
std::string write_other_tag(std::span<const std::string_view> tags, size_t depth = 1) {
  std::map<char, std::vector<std::string_view>> by_next_byte;
  for (const std::string_view name : tags) by_next_byte[name[depth]].push_back(name);
  std::string next_bytes;
  std::string branches;
  for (const auto& [byte, names] : by_next_byte) {
    next_bytes += byte;
    if (depth + 1 < names[0].size()) branches += "|" + write_other_tag(names, depth + 1);
  }
  return fmt::format("{}([^<{}]{})", tags[0][depth - 1], next_bytes, branches);
}

// Matches one step through a text that holds no </parameter>.
std::string write_text_step() {
  return "[^<]|" + write_false_starts() + write_other_tag({&kParameterCloser, 1});
}

// Any text, and its closing tag. A </parameter> inside it has something other than a call's next tag after
// it.
std::string write_free_value() {
  constexpr std::string_view kTags[] = {kParameterOpener, kParameterCloser, kFunctionCloser};
  const std::string inner_closer =
      fmt::format("({0}[{1}]*)+([^<{1}]|{2})", kParameterCloser, kBlankClass, write_other_tag(kTags));
  return tag::automaton(
      fmt::format("({0}|{1})*{2}(\\n?{2})*", write_text_step(), inner_closer, kParameterCloser));
}

// The closing tag cannot occur in it at all, since characters are counted up to there.
std::string write_bounded_text(int64_t least, std::optional<int64_t> most) {
  if (least == 0) return tag::text_without({quote_json(kParameterCloser)}, most);
  // An automaton compiles in time that grows with `least`.
  constexpr int kMostUnrolled = 32;
  if (least > kMostUnrolled) {
    return tag::sequence({tag::regex(fmt::format("[^<]{{{}}}", least)),
                          write_bounded_text(0, most ? std::optional(*most - least) : std::nullopt)});
  }
  const std::string_view counted = !most || *most >= 2 * least ? "([^<]|<[^</])" : "[^<]";
  // xgrammar lets the text outgrow its limit unless it can end there, so it may end in part of the tag.
  return tag::automaton(
      fmt::format("{}{{{}}}({})*{}", counted, least, write_text_step(), write_false_starts()), most);
}

// Empty if the string may be anything.
std::string write_string(const Value& schema) {
  // With no '<' in its wildcards, a value cannot run on over the tags that follow.
  if (find_member(schema, "pattern") != nullptr)
    return tag::regex(narrow_pattern(open_pattern(member_text(schema, "pattern")), "<"));
  if (const std::string_view pattern = find_format_pattern(member_text(schema, "format")); !pattern.empty())
    return tag::regex(pattern);
  const Value* least = find_member(schema, "minLength");
  const Value* most = find_member(schema, "maxLength");
  if (most != nullptr && most->as_integer() > INT32_MAX) most = nullptr;
  if (most == nullptr && (least == nullptr || least->as_integer() == 0)) return "";
  return write_bounded_text(least != nullptr ? least->as_integer() : 0,
                            most != nullptr ? std::optional(most->as_integer()) : std::nullopt);
}

// With its newlines and its closing tag. Both schemas are simple.
std::string write_value(const Value& schema, const Value& root, const std::string& subject) {
  tag::List options;
  for (const Value* option : list_alternatives(schema, root)) {
    if (const auto& values = member_items(*option, "enum"); !values.empty()) {
      for (const Value& value : values)
        options.add(tag::literal(value.is<jinja::Text>() ? value.as_text().view() : to_json_text(value)));
    } else if ((stated_types(*option) & ~kJsonString) != 0) {
      options.add(tag::json(simplify_schema(*option, root, {.subject = subject})));
    } else if (const std::string text = write_string(*option); !text.empty()) {
      options.add(text);
    } else {
      return write_free_value();
    }
  }
  if (options.size() == 0) throw InvalidRequest("cannot enforce {}: a '$ref' leads only to itself", subject);
  return tag::sequence(
      {tag::literal("\n"), tag::either(options), tag::literal(fmt::format("\n{}", kParameterCloser))});
}

const Value& find_object(const Value& root, const std::string& subject) {
  const std::vector<const Value*> options = list_alternatives(root, root);
  if (options.size() != 1)
    throw InvalidRequest("cannot enforce {}: 'anyOf' and 'oneOf' are not supported at its top", subject);
  if ((stated_types(*options[0]) & ~kJsonObject) != 0)
    throw InvalidRequest("cannot enforce {}: its 'type' must be 'object'", subject);
  for (const char* keyword :
       {"enum", "patternProperties", "propertyNames", "minProperties", "maxProperties"}) {
    if (find_member(*options[0], keyword) != nullptr)
      throw InvalidRequest("cannot enforce {}: '{}' is not supported at its top", subject, keyword);
  }
  return *options[0];
}

void add_strict_parameters(const Tool& tool, tag::List& body) {
  const std::string subject = describe_schema(tool);
  const Value root = simplify_schema(tool.parameters, tool.parameters,
                                     {.subject = subject, .is_strict = true, .has_bare_strings = true});
  const Value& object = find_object(root, subject);
  std::set<std::string_view> required_names;
  for (const Value& name : member_items(object, "required")) required_names.insert(name.as_text().view());
  tag::List all;  // only to bound their size
  tag::List optional;
  std::vector<std::string> required;
  for (const auto& [key, schema] : member_entries(object, "properties")) {
    const std::string_view name = key.as_text().view();
    if (!fits_in_tag(name))
      throw InvalidRequest("cannot enforce {}: the model cannot write the name '{:.100}'", subject, name);
    const std::string parameter = tag::sequence(
        {tag::literal(fmt::format("\n{}{}>", kParameterOpener, name)), write_value(schema, root, subject)});
    all.add(parameter);
    required_names.contains(name) ? required.push_back(parameter) : optional.add(parameter);
  }
  for (size_t i = 0; i <= required.size(); ++i) {
    if (optional.size() > 0) body.add(tag::repeat(tag::either(optional), 0, optional.size()));
    if (i < required.size()) body.add(required[i]);
  }
}

}  // namespace

std::string write_xml_body(const Tool& tool) {
  tag::List body;
  if (!tool.is_strict) {
    // A character has up to four bytes.
    const std::string opener = fmt::format(R"(\n{}[^>\n]{{1,{}}}>)", kParameterOpener, kMaxNameSize / 4);
    body.add(tag::repeat(tag::sequence({tag::regex(opener), write_free_value()}), 0, -1));
  } else if (!tool.parameters.is<jinja::Undefined>()) {
    add_strict_parameters(tool, body);
  }
  body.add(tag::literal(fmt::format("\n{}", kFunctionCloser)));
  return tag::sequence(body);
}

}  // namespace qwick
