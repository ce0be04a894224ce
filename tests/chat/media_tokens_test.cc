#include <fmt/core.h>
#include <gmock/gmock.h>

#include <random>
#include <set>

#include "chat/chat_template.h"
#include "checkpoint/model_file.h"

namespace qwick {
namespace {

class MediaTokens : public testing::Test {
 protected:
  ChatTemplate load(std::string_view model) const {
    return {map_model_file(fmt::format("tests/data/models/{}/chat_template.jinja", model))->text(),
            tokenizer_};
  }

  // With no groups it is a picture. Every byte of a frame is its index.
  Attachment attach(size_t offset, int rows, int columns, int num_groups = 0) {
    Media media{.width = 1, .height = 1, .rows = rows, .columns = columns};
    media.num_frames = std::max(1, 2 * num_groups);
    media.digest.back() = ++num_attached_;
    for (int i = 0; i < num_groups; ++i) media.timestamps.push_back(fmt::format("<{}.5 seconds>", i));
    media.decode = [this](std::span<uint8_t> pixels, const std::stop_token& /*stop*/) {
      ++num_decoded_;
      for (size_t i = 0; i < pixels.size(); ++i) pixels[i] = i / 3;
    };
    return {.medium = num_groups > 0 ? Medium::kVideo : Medium::kImage, .offset = offset, .media = media};
  }

  const Tokenizer tokenizer_ = Tokenizer::load("tiny-model/model");
  uint8_t num_attached_ = 0;
  int num_decoded_ = 0;
};

TEST_F(MediaTokens, SpansCoverThePadsAndBoundariesKeepTheirPlaces) {
  std::mt19937 random(1);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (const char* model : {"Qwen3.5-0.8B", "Qwen3.5-35B-A3B", "Qwen3.6-27B", "Qwen3.8-27B"}) {
    const ChatTemplate chat = load(model);
    for (int trial = 0; trial < 30; ++trial) {
      Conversation conversation{.messages = {{Role::kSystem, "S"}}};
      for (int i = below(4); i >= 0; --i) {
        Message message{below(2) == 0 ? Role::kUser : Role::kTool, "a <|video_pad|>"};
        for (size_t offset = below(20); offset <= message.text.size(); offset += below(15))
          message.attachments.push_back(attach(offset, 1 + below(4), 1 + below(4), below(3)));
        conversation.messages.insert(conversation.messages.end(), {{Role::kAssistant, "A"}, message});
      }
      const Prompt prompt = chat.render(conversation);
      std::vector<TokenId> rest = prompt.tokens;
      std::set<std::array<uint8_t, 32>> digests;
      for (const MediaSpan& span : prompt.media) {
        EXPECT_THAT(tokenizer_.decode({&rest[span.position - 1], &rest[span.end() + 1]}),
                    testing::MatchesRegex("<.vision_start.>(<.(image|video)_pad.>)+<.vision_end.>"));
        std::fill_n(&rest[span.position], span.num_tokens(), 0);
        EXPECT_TRUE(digests.insert(span.digest).second);
      }
      for (const TokenId token : rest) EXPECT_FALSE(tokenizer_.token_bytes(token).ends_with("_pad|>"));
      for (const auto [position, kind] : prompt.boundaries) {
        const bool is_header = kind == PromptBoundary::kTurn || kind == PromptBoundary::kQuestion;
        EXPECT_THAT(tokenizer_.decode(std::span(prompt.tokens).first(position)),
                    testing::EndsWith(is_header ? "<|im_start|>assistant\n" : "<|im_end|>\n"));
      }
    }
  }
  EXPECT_EQ(num_decoded_, 0);
}

TEST_F(MediaTokens, AVideoIsDecodedOnceForAllItsGroupsAndThenLetGo) {
  const Prompt prompt = load("Qwen3.5-9B").render({.messages = {{.attachments = {attach(0, 1, 1, 3)}}}});
  ASSERT_EQ(prompt.media.size(), 3);
  EXPECT_THAT(prompt.media[1].decode({}).frames.size(), 6);
  MediaPixels last = prompt.media[2].decode({});
  EXPECT_THAT(std::vector(last.frames.begin(), last.frames.end()), testing::ElementsAre(4, 4, 4, 5, 5, 5));
  EXPECT_EQ(num_decoded_, 1);
  EXPECT_EQ(last.owner.use_count(), 1);
}

TEST_F(MediaTokens, ATemplateForTextAloneRefusesThem) {
  for (const char* model : {"Qwen3-0.6B", "QwQ-32B"}) {
    for (const int num_groups : {0, 1}) {
      const Conversation conversation{
          .messages = {{.text = "Q", .attachments = {attach(0, 1, 1, num_groups)}}}};
      EXPECT_THROW(load(model).render(conversation), InvalidRequest);
    }
  }
}

}  // namespace
}  // namespace qwick
