#include "chat/grammar.h"

#include <algorithm>

#include "chat/markup.h"
#include "chat/structural_tag.h"
#include "chat/xml_grammar.h"

namespace qwick {
namespace {

using jinja::Value;

std::string write_schema(const Value& schema, const SchemaRules& rules) {
  return tag::json(simplify_schema(schema, schema, rules));
}

std::string write_any_object() { return write_schema(jinja::parse_json(R"({"type": "object"})"), {}); }

Value parse_schema(std::string_view json) {
  try {
    return jinja::parse_json(json);
  } catch (const Error& error) {
    throw InvalidRequest("cannot read the reply's schema: {}", error.what());
  }
}

std::string write_content(const OutputFormat& format) {
  switch (format.kind) {
    case OutputFormat::Kind::kText: break;
    case OutputFormat::Kind::kJsonObject: return write_any_object();
    case OutputFormat::Kind::kJsonSchema:
      return write_schema(parse_schema(format.text),
                          {.subject = "the reply's schema", .is_strict = format.is_strict});
    case OutputFormat::Kind::kRegex: return tag::regex(format.text);
    case OutputFormat::Kind::kChoice: {
      if (format.choices.empty()) throw InvalidRequest("the reply needs at least one choice");
      tag::List choices;
      for (const std::string& choice : format.choices) choices.add(tag::literal(choice));
      return tag::either(choices);
    }
    case OutputFormat::Kind::kGrammar: return tag::grammar(format.text);
  }
  return "";
}

// From the name up to where </tool_call> is due: the text that names the tool, and the format of the rest.
std::pair<std::string, std::string> write_function(const Tool& tool, CallFormat format) {
  if (format == CallFormat::kXml) {
    if (!fits_in_tag(tool.name))
      throw InvalidRequest("the model cannot write the tool's name '{:.100}'", tool.name);
    return {fmt::format("{}{}>", kFunctionOpener, tool.name), write_xml_body(tool)};
  }
  std::string arguments = tool.is_strict ? tag::literal("{}") : write_any_object();
  if (tool.is_strict && !tool.parameters.is<jinja::Undefined>()) {
    const Value schema = simplify_schema(tool.parameters, tool.parameters,
                                         {.subject = describe_schema(tool), .is_strict = true});
    JsonTypes types = 0;
    for (const Value* option : list_alternatives(schema, schema)) types |= stated_types(*option);
    if ((types & ~kJsonObject) != 0)
      throw InvalidRequest("cannot enforce {}: its 'type' must be 'object'", describe_schema(tool));
    if (types != 0) arguments = tag::json(schema);
  }
  return {fmt::format(R"({{"name": {}, "arguments": )", quote_json(tool.name)),
          tag::sequence({arguments, tag::literal("}")})};
}

// What follows <tool_call>.
std::string write_wrapped(std::span<const Tool> tools, CallFormat format) {
  tag::List functions;
  tag::List loose_names;  // these share one body, so that many tools compile as fast as one
  std::string loose_body;
  for (const Tool& tool : tools) {
    auto [name, body] = write_function(tool, format);
    if (tool.is_strict) {
      functions.add(tag::sequence({tag::literal(name), body}));
    } else {
      loose_names.add(tag::literal(name));
      loose_body = std::move(body);
    }
  }
  if (loose_names.size() > 0) functions.add(tag::sequence({tag::either(loose_names), loose_body}));
  return tag::sequence(
      {tag::literal("\n"), tag::either(functions), tag::literal(fmt::format("\n{}", kCallCloser))});
}

std::string write_calls(std::span<const Tool> tools, CallFormat format, bool may_repeat) {
  std::string call = tag::sequence({tag::literal(kCallOpener), write_wrapped(tools, format)});
  if (!may_repeat) return call;
  return tag::sequence({call, tag::repeat(tag::sequence({tag::literal("\n"), call}), 0, -1)});
}

// Free text, in which whatever the parser would take for a call is held to its tool's form.
std::string write_text_with_calls(std::span<const Tool> tools, CallFormat format) {
  if (format == CallFormat::kHermes)
    return tag::text_with({tag::rule(kCallOpener, write_wrapped(tools, format))});
  tag::List rules;
  for (const Tool& tool : tools) {
    const auto [name, body] = write_function(tool, format);
    rules.add(tag::rule(name, body));
  }
  return tag::text_with(rules);
}

std::string write_reply(const Conversation& conversation, const ToolSet& tool_set, CallFormat format,
                        bool thinks) {
  const auto after_thinking = [&](const std::string& reply) {
    return thinks ? tag::sequence({tag::literal(kAfterThinking), reply}) : reply;
  };
  const std::span<const Tool> tools = tool_set.tools();
  if (conversation.tool_choice == ToolChoice::kNamed) {
    const Tool* tool = tool_set.find(conversation.chosen_tool);
    if (tool == nullptr)
      throw InvalidRequest("tool_choice names '{:.100}', which is not among the tools",
                           conversation.chosen_tool);
    return after_thinking(write_calls({tool, 1}, format, /*may_repeat=*/false));
  }
  if (conversation.tool_choice == ToolChoice::kRequired) {
    if (tools.empty()) throw InvalidRequest("tool_choice requires a call, but there are no tools");
    return after_thinking(write_calls(tools, format, conversation.allows_parallel_calls));
  }
  const bool may_call = !tools.empty() && conversation.tool_choice == ToolChoice::kAuto;
  if (const std::string content = write_content(conversation.output_format); !content.empty()) {
    return after_thinking(
        may_call ? tag::either({content, write_calls(tools, format, conversation.allows_parallel_calls)})
                 : content);
  }
  if (tools.empty()) return "";
  // The prompt still lists the tools, so the model must be kept from writing a call as its answer.
  if (!may_call) return tag::text_without({quote_json(kCallOpener), quote_json(kFunctionOpener)});
  return std::ranges::any_of(tools, &Tool::is_strict) ? write_text_with_calls(tools, format) : "";
}

std::string write_tag(const std::string& format) {
  if (format.empty()) return "";
  return fmt::format(R"({{"type":"structural_tag","format":{}}})", tag::sequence({format}));
}

}  // namespace

std::string write_grammar(const OutputFormat& format) { return write_tag(write_content(format)); }

std::string write_grammar(const Conversation& conversation, const ToolSet& tools, CallFormat call_format,
                          bool thinks) {
  return write_tag(write_reply(conversation, tools, call_format, thinks));
}

}  // namespace qwick
