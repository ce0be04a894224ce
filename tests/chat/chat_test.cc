#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "chat/chat_template.h"
#include "chat/reply_parser.h"

namespace qwick {
namespace {

using Reply = std::pair<std::string, std::string>;  // reasoning, content

Reply parse(ThinkBlock start, const std::vector<std::string_view>& parts) {
  ReplyParser parser(start);
  Reply reply;
  const auto collect = [&](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      const bool is_reasoning = event.kind == ReplyEvent::Kind::kReasoning;
      EXPECT_FALSE(event.text.empty());
      EXPECT_TRUE(!is_reasoning || reply.second.empty());
      (is_reasoning ? reply.first : reply.second) += event.text;
    }
  };
  for (const std::string_view part : parts) collect(parser.push(part));
  collect(parser.finish());
  return reply;
}

void expect_at_every_split(ThinkBlock start, std::string_view text, const Reply& expected) {
  std::vector<std::string_view> bytes;
  for (size_t cut = 0; cut <= text.size(); ++cut) {
    EXPECT_EQ(parse(start, {text.substr(0, cut), text.substr(cut)}), expected) << text << " cut at " << cut;
    bytes.push_back(text.substr(cut, 1));
  }
  EXPECT_EQ(parse(start, bytes), expected) << text;
}

TEST(ReplyParser, SortsReasoningFromContent) {
  constexpr auto kOpen = ThinkBlock::kOpen;
  constexpr auto kUnopened = ThinkBlock::kUnopened;
  constexpr auto kClosed = ThinkBlock::kClosed;
  expect_at_every_split(kOpen, "Two and two.\n</think>\n\nIt is 4.", {"Two and two.", "It is 4."});
  expect_at_every_split(kOpen, "\n</think>\n\nHello.", {"", "Hello."});
  expect_at_every_split(kOpen, "\n\n  a \n b \t\n</think>\n\n    code\n\n", {"  a \n b", "    code"});
  expect_at_every_split(kOpen, "Cut short </thi", {"Cut short </thi", ""});
  expect_at_every_split(kOpen, "a <</think>b `</think>` <think>", {"a <", "b `</think>` <think>"});
  expect_at_every_split(kOpen, "<think>\nTwice.\n</think>\n\nYes.", {"Twice.", "Yes."});
  expect_at_every_split(kOpen, "a <think> b</think>c", {"a <think> b", "c"});
  expect_at_every_split(kUnopened, "<think>\nSimple.\n</think>\n\nYes.", {"Simple.", "Yes."});
  expect_at_every_split(kUnopened, "Say <think>a</think>", {"", "Say <think>a</think>"});
  expect_at_every_split(kUnopened, "<thin", {"", "<thin"});
  expect_at_every_split(kClosed, "<think>a</think>b", {"", "<think>a</think>b"});
  expect_at_every_split(kClosed, "", {"", ""});
}

TEST(ReplyParser, RandomTextGivesTheSameAtEverySplit) {
  constexpr std::string_view kPieces[] = {"<think>", "</think>", "<", "</th", "ink>", "\n", " ", "a", "é"};
  std::mt19937 random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    std::string text;
    for (size_t count = random() % 8; count > 0; --count) text += kPieces[random() % std::size(kPieces)];
    const auto start = static_cast<ThinkBlock>(trial % 3);
    expect_at_every_split(start, text, parse(start, {text}));
  }
}

TEST(ReplyParser, HoldsBackOnlyWhatItMust) {
  ReplyParser parser(ThinkBlock::kOpen);
  EXPECT_EQ(parser.push("a\n</").at(0).text, "a");
  EXPECT_EQ(parser.push("b").at(0).text, "\n</b");
  EXPECT_TRUE(parser.is_reasoning());
  EXPECT_EQ(parser.push("</think>c </").at(0).text, "c </");
  EXPECT_FALSE(parser.is_reasoning());
}

TEST(ChatTemplate, RefusesMalformedText) {
  const ChatTemplate chat("{{ messages[0].content }}", Tokenizer::load("tiny-model/model"));
  const std::pair<Conversation, const char*> cases[] = {
      {{.messages = {{.text = "\xFF"}}}, "not valid UTF-8"},
      {{.messages = {{.text = "a"}}, .tools = {"{"}}, "a tool must be a JSON object"},
      {{.messages = {{.text = "a"}}, .template_kwargs = std::string(100000, '[')}, "nested over"},
      {{.messages = {{.text = ""}}}, "empty prompt"},
  };
  for (const auto& [conversation, message] : cases) {
    EXPECT_THAT(([&, &conversation = conversation] { chat.render(conversation); }),
                testing::ThrowsMessage<InvalidRequest>(testing::HasSubstr(message)));
  }
}

}  // namespace
}  // namespace qwick
