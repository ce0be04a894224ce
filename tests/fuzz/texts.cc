#include <nlohmann/json.hpp>

#include "chat/reply_parser.h"
#include "chat/tool_set.h"
#include "tests/fuzz/harness.h"
#include "text/jinja/template.h"
#include "text/unicode.h"

namespace qwick::fuzz {
namespace {

struct Parsed {
  std::string reasoning;
  std::string content;
  std::vector<std::pair<std::string, std::string>> calls;

  bool operator==(const Parsed&) const = default;
};

Parsed parse(ReplyParser parser, std::string_view text, size_t part_bytes, bool is_cut_short) {
  using Kind = ReplyEvent::Kind;
  Parsed reply;
  bool is_in_call = false;
  const auto collect = [&](const std::vector<ReplyEvent>& events) {
    for (const auto& [kind, delta] : events) {
      require(is_in_call == (kind > Kind::kCallStart), "nothing comes inside a call but its arguments");
      is_in_call = kind == Kind::kCallStart || kind == Kind::kArguments;
      if (kind == Kind::kReasoning) reply.reasoning += delta;
      if (kind == Kind::kContent) reply.content += delta;
      if (kind == Kind::kCallStart) reply.calls.emplace_back(delta, "");
      if (kind == Kind::kArguments) reply.calls.back().second += delta;
      if (kind < Kind::kCallEnd) continue;
      require(nlohmann::json::accept(reply.calls.back().second) == (kind == Kind::kCallEnd),
              "arguments parse if and only if their call counts");
      if (kind == Kind::kCallDropped) reply.calls.pop_back();
    }
  };
  for (size_t at = 0; at < text.size(); at += part_bytes) collect(parser.push(text.substr(at, part_bytes)));
  collect(parser.finish(is_cut_short));
  require(!is_in_call, "every call ends");
  return reply;
}

}  // namespace

// A template, and its variables as JSON.
void jinja(std::string_view input) {
  const qwick::jinja::Template parsed(take_part(input));
  const qwick::jinja::Value variables = qwick::jinja::parse_json(input.empty() ? "{}" : input);
  if (variables.get_dict() == nullptr) throw Error("the variables are no object");
  const MarkedText text = parsed.render(*variables.get_dict(), {.steps = 20'000, .text_bytes = 1 << 16});
  require(find_invalid_utf8(text.str()) == std::string::npos, "a rendering is UTF-8");
}

// A byte of settings, a JSON array of tools, and what a model wrote.
void tool_calls(std::string_view input) {
  const std::string_view settings = take_part(input);
  const auto is_set = [&](int bit) { return !settings.empty() && (settings[0] >> bit & 1) != 0; };
  const qwick::jinja::Value tools = qwick::jinja::parse_json(take_part(input));
  if (tools.get_list() == nullptr) throw Error("the tools are no array");
  if (find_invalid_utf8(input) != std::string::npos) throw Error("a detokenizer gives only UTF-8");
  const ReplyParser parser(is_set(0) ? ThinkBlock::kOpen : ThinkBlock::kUnopened,
                           {.tools = std::make_shared<ToolSet>(tools.get_list()->items),
                            .call_format = is_set(1) ? CallFormat::kHermes : CallFormat::kXml,
                            .allows_parallel_calls = !is_set(2),
                            .has_format = is_set(3)});
  const Parsed whole = parse(parser, input, input.size(), is_set(4));
  for (const size_t part_bytes : {1, 7})
    require(parse(parser, input, part_bytes, is_set(4)) == whole, "the cuts do not matter");
}

}  // namespace qwick::fuzz
