#include "engine/reply.h"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "tests/engine/transcript.h"

namespace qwick {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(StopMatcher, HoldsBackOnlyWhatCouldStartAStopString) {
  StopMatcher matcher(std::vector<std::string>{"aab", ""});
  EXPECT_EQ(matcher.push("xa"), "x");
  EXPECT_EQ(matcher.push("aa"), "a");
  EXPECT_EQ(matcher.push("c"), "aac");
  EXPECT_EQ(matcher.push("aa"), "");
  EXPECT_EQ(matcher.flush(), "aa");
  EXPECT_EQ(matcher.match(), nullptr);
}

TEST(StopMatcher, EqualsAPlainSearchHoweverTheTextIsCut) {
  std::mt19937 random(1);
  const auto letters = [&](size_t most) {
    std::string text(1 + random() % most, ' ');
    for (char& letter : text) letter = "aab"[random() % 3];
    return text;
  };
  for (int i = 0; i < 5000; ++i) {
    const std::vector<std::string> stops = {letters(9), letters(9), letters(9)};
    StopMatcher matcher(stops);
    std::string text;
    std::string released;
    for (int j = 0; j < 5; ++j) {
      const std::string piece = letters(4);
      text += piece;
      released += matcher.push(piece);
    }
    released += matcher.flush();

    std::pair best(std::string::npos, std::string::npos);  // the end, then the start
    for (const std::string& stop : stops) {
      if (const size_t start = text.find(stop); start != std::string::npos) {
        best = std::min(best, {start + stop.size(), start});
      }
    }
    ASSERT_EQ(released, text.substr(0, best.second));
    ASSERT_EQ(matcher.match() != nullptr ? *matcher.match() : "",
              text.substr(released.size(), best.first - best.second));
  }
}

class ReplyTest : public testing::Test {
 protected:
  // The reply to a model that would write `text`.
  Transcript reply_to(Request request, const std::string& text) {
    Transcript transcript;
    request.prompt = {1};
    const auto record = [&](const Output& output) { transcript.add(output); };
    Reply reply(std::make_shared<const Job>(std::move(request), record, rules_), 0);
    for (const TokenId token : tokenizer_.encode(text)) reply.add({.token = token});
    return transcript;
  }

  TokenId id(const std::string& text) const { return tokenizer_.encode(text).at(0); }

  const Tokenizer tokenizer_ = Tokenizer::load("tiny-model/model");
  const ModelRules rules_{2048, 100, {&tokenizer_, {id("<|im_end|>")}}};
};

TEST_F(ReplyTest, AStopStringIsFoundAcrossTokensAndCharacters) {
  const Transcript reply = reply_to({.stop_strings = {"🙂 an"}}, "naïve 🙂 or 🙂 and more");
  EXPECT_EQ(reply.text, "naïve 🙂 or ");
  EXPECT_EQ(reply.finish, Finish::kStopString);
  EXPECT_EQ(reply.detail, "🙂 an");
  EXPECT_EQ(tokenizer_.decode(reply.tokens), "naïve 🙂 or 🙂 and");
}

TEST_F(ReplyTest, HeldTextComesOutAtAnyOtherEnd) {
  const Transcript ended = reply_to({.stop_strings = {"123"}}, "012<|im_end|>3");
  EXPECT_EQ(ended.text, "012");
  EXPECT_EQ(ended.finish, Finish::kEndToken);
  EXPECT_EQ(ended.tokens.size(), 4);
  const Transcript cut = reply_to({.max_tokens = 3, .stop_strings = {"123"}}, "0123");
  EXPECT_EQ(cut.text, "012");
  EXPECT_EQ(cut.finish, Finish::kLength);
}

TEST_F(ReplyTest, AStopAtTheLastTokenIsNotALengthLimit) {
  EXPECT_EQ(reply_to({.max_tokens = 2, .stop_strings = {"1"}}, "01").finish, Finish::kStopString);
  EXPECT_EQ(reply_to({.max_tokens = 2}, "0<|im_end|>").finish, Finish::kEndToken);
}

TEST_F(ReplyTest, IgnoringTheEndTokenKeepsStopTokens) {
  Request request{.stop_tokens = {id("9"), id("2")}, .ignore_eos = true};
  EXPECT_EQ(reply_to(request, "0<|im_end|>123").text, "01");
  request.skip_special_tokens = false;
  const Transcript reply = reply_to(request, "0<|im_end|>123");
  EXPECT_EQ(reply.text, "0<|im_end|>1");
  EXPECT_EQ(reply.finish, Finish::kStopToken);
}

TEST_F(ReplyTest, ACharacterCutByTheLimitIsReplaced) {
  EXPECT_EQ(reply_to({.max_tokens = 1}, "𓀀").text, "\uFFFD");
}

TEST(Job, NamesEachFieldThatIsOutOfRange) {
  const std::vector<std::pair<const char*, Request>> cases = {
      {"prompt holds the token id 50", {.prompt = {50}}},
      {"prompt holds the token id -1", {.prompt = {-1}}},
      {"max_tokens", {.max_tokens = -1}},
      {"n must", {.num_choices = 0}},
      {"n must", {.num_choices = kMaxChoices + 1}},
      {"temperature", {.sampling = {.temperature = -1}}},
      {"temperature", {.sampling = {.temperature = NAN}}},
      {"temperature", {.sampling = {.temperature = INFINITY}}},
      {"top_k", {.sampling = {.top_k = -2}}},
      {"top_p", {.sampling = {.top_p = 1.5}}},
      {"min_p", {.sampling = {.min_p = -0.5}}},
      {"presence_penalty", {.sampling = {.presence_penalty = 3}}},
      {"frequency_penalty", {.sampling = {.frequency_penalty = -3}}},
      {"repetition_penalty", {.sampling = {.repetition_penalty = 0}}},
      {"logit_bias holds the token id 50", {.logit_biases = {{50, 1}}}},
      {"value of logit_bias", {.logit_biases = {{1, 101}}}},
      {"twice", {.logit_biases = {{1, 1}, {2, 1}, {1, 2}}}},
      {"logit_bias may hold", {.logit_biases = std::vector<LogitBias>(kMaxLogitBiases + 1)}},
      {"stop needs a tokenizer", {.stop_strings = {"a"}}},
      {"stop may hold", {.stop_strings = std::vector<std::string>(kMaxStopStrings + 1, "a")}},
      {"string in stop", {.stop_strings = {std::string(kMaxStopStringBytes + 1, 'a')}}},
      {"stop_token_ids holds", {.stop_tokens = {50}}},
      {"stop_token_ids may hold", {.stop_tokens = std::vector<TokenId>(kMaxStopTokens + 1)}},
      {"top logprobs", {.num_top_logprobs = kMaxTopLogprobs + 1}},
      {"top prompt logprobs", {.num_top_prompt_logprobs = -1}},
  };
  const ModelRules rules{50, 10};
  for (const auto& [message, fields] : cases) {
    Request request = fields;
    request.prompt.push_back(1);
    EXPECT_THAT([&] { return Job(request, {}, rules); }, ThrowsMessage<InvalidRequest>(HasSubstr(message)));
  }
  EXPECT_THROW(Job({}, {}, rules), InvalidRequest);
}

TEST(Job, LowersMaxTokensToTheWindowButNeverCutsAPrompt) {
  const ModelRules rules{50, 10};
  const auto job = [&](int prompt_size, std::optional<int> max_tokens) {
    return Job({.prompt = std::vector<TokenId>(prompt_size), .max_tokens = max_tokens}, {}, rules);
  };
  EXPECT_EQ(job(4, {}).max_tokens, 6);
  EXPECT_EQ(job(9, 1 << 30).max_tokens, 1);
  EXPECT_EQ(job(10, 0).max_tokens, 0);
  EXPECT_THROW(job(11, 0), PromptTooLong);
  EXPECT_THAT([&] { job(10, 1); },
              ThrowsMessage<PromptTooLong>(HasSubstr("maximum context length is 10 tokens")));
}

}  // namespace
}  // namespace qwick
