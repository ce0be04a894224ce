#pragma once

// Runs the parser, and checks the order of its events as a client would rely on it.

#include <gmock/gmock.h>

#include "chat/reply_parser.h"
#include "chat/tool_set.h"

namespace qwick {

using Call = std::pair<std::string, std::string>;  // name, arguments

struct Parsed {
  std::string reasoning;
  std::string content;
  std::vector<Call> calls;

  bool operator==(const Parsed&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Parsed& reply) {
    return out << testing::PrintToString(std::tie(reply.reasoning, reply.content, reply.calls));
  }
};

struct Reading {
  ThinkBlock start = ThinkBlock::kClosed;
  ReplyRules rules;
  bool is_cut_short = false;
};

inline ReplyRules rules_for(const std::vector<std::string>& tools, CallFormat format) {
  std::vector<jinja::Value> definitions(tools.size());
  std::ranges::transform(tools, definitions.begin(), jinja::parse_json);
  return {.tools = tools.empty() ? nullptr : std::make_shared<ToolSet>(definitions), .call_format = format};
}

inline Parsed parse(const Reading& reading, const std::vector<std::string_view>& parts) {
  using Kind = ReplyEvent::Kind;
  ReplyParser parser(reading.start, reading.rules);
  Parsed reply;
  bool is_in_call = false;
  const auto collect = [&](const std::vector<ReplyEvent>& events) {
    for (const auto& [kind, text] : events) {
      const bool ends_call = kind == Kind::kCallEnd || kind == Kind::kCallDropped;
      ASSERT_EQ(is_in_call, ends_call || kind == Kind::kArguments);
      ASSERT_EQ(text.empty(), ends_call);
      is_in_call = kind == Kind::kCallStart || kind == Kind::kArguments;
      if (kind == Kind::kReasoning) {
        EXPECT_TRUE(reply.content.empty() && reply.calls.empty());
        reply.reasoning += text;
      }
      if (kind == Kind::kContent) reply.content += text;
      if (kind == Kind::kCallStart) reply.calls.emplace_back(text, "");
      if (kind == Kind::kArguments) reply.calls.back().second += text;
      if (kind == Kind::kCallDropped) {
        EXPECT_ANY_THROW(jinja::parse_json(reply.calls.back().second)) << "a client would run this";
        reply.calls.pop_back();
      }
    }
  };
  for (const std::string_view part : parts) collect(parser.push(part));
  collect(parser.finish(reading.is_cut_short));
  EXPECT_FALSE(is_in_call);
  EXPECT_EQ(parser.num_calls(), reply.calls.size());
  return reply;
}

inline std::vector<std::string_view> cut_into_bytes(std::string_view text) {
  std::vector<std::string_view> bytes(text.size());
  for (size_t i = 0; i < text.size(); ++i) bytes[i] = text.substr(i, 1);
  return bytes;
}

// The result for the whole text, which must also be that for each way of cutting it.
inline Parsed parse_at_every_split(const Reading& reading, std::string_view text) {
  Parsed whole = parse(reading, {text});
  for (size_t cut = 0; cut < text.size(); ++cut)
    EXPECT_EQ(parse(reading, {text.substr(0, cut), text.substr(cut)}), whole) << text << " cut at " << cut;
  EXPECT_EQ(parse(reading, cut_into_bytes(text)), whole) << text;
  return whole;
}

}  // namespace qwick
