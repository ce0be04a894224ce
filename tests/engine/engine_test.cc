#include "engine/engine.h"

#include <gmock/gmock.h>

#include <future>
#include <random>
#include <set>

#include "checkpoint/checkpoint.h"
#include "tests/engine/hash_backend.h"
#include "tests/engine/transcript.h"

namespace qwick {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr size_t kGiB = size_t{1} << 30;

// Real models' shapes on a card of a given size.
struct Card {
  Card(const std::string& name, size_t gibibytes) : model("tests/data/models/" + name, LoadFormat::kDummy) {
    backend.own_traits = {"a card", 2, 8192, 256, false};
    backend.own_memory = {gibibytes * kGiB, gibibytes * kGiB - kGiB / 2};
  }

  MemoryPlan plan(const EngineOptions& options = {}) const {
    return plan_memory(backend, model.config(), model.tensors(), options, tower);
  }

  std::string refusal(const EngineOptions& options = {}) const {
    try {
      plan(options);
    } catch (const Error& error) {
      return error.what();
    }
    return "none";
  }

  Checkpoint model;
  HashBackend backend;
  const VisionConfig* tower = nullptr;
};

TEST(MemoryPlan, ALargeCardGetsTheWholeWindowAndEverySlot) {
  const MemoryPlan plan = Card("Qwen3.5-35B-A3B-FP8", 80).plan();
  EXPECT_EQ(plan.limits.max_length, 262144);
  EXPECT_EQ(plan.max_sequences, 256);
  EXPECT_GT(plan.limits.num_slots, 256);
  EXPECT_TRUE(plan.limits.has_mtp_layer);
  EXPECT_EQ(plan.limits.max_rows, 8192);
  EXPECT_LE(plan.total_bytes(), 72 * kGiB);
  EXPECT_GT(plan.total_bytes() + plan.footprint.page_bytes, 72 * kGiB);
}

TEST(MemoryPlan, ASmallCardGetsAShorterWindowAndAFewSlots) {
  const MemoryPlan plan = Card("Qwen3.5-9B", 24).plan();
  EXPECT_GT(plan.limits.max_length, 65536);
  EXPECT_LT(plan.limits.max_length, 262144);
  EXPECT_GE(plan.max_sequences, 4);
  EXPECT_LT(plan.state_bytes(), plan.kv_bytes());
}

TEST(MemoryPlan, ACardThatItsModelNearlyFillsStillRunsFourRequestsInAUsefulWindow) {
  for (const auto& [name, gibibytes] :
       {std::pair("Qwen3.5-4B", 12), {"Qwen3.5-9B", 24}, {"Qwen3.5-27B-FP8", 40}}) {
    Card card(name, gibibytes);
    card.backend.own_traits = {"a small card", 2, 2048, 32, 0, true};
    card.tower = &card.model.vision()->config;
    const MemoryPlan plan = card.plan();
    EXPECT_GE(plan.max_sequences, 4);
    EXPECT_GT(plan.limits.num_slots, plan.max_sequences);
    EXPECT_GT(plan.limits.max_length, 40000);
    EXPECT_LT(plan.total_bytes(), card.backend.own_memory.free_bytes - kGiB / 2);
  }
}

TEST(MemoryPlan, NamesTheLargestWindowThatFits) {
  const Card card("Qwen3.5-9B", 24);
  const std::string message = card.refusal({.max_model_len = 262144});
  const std::string_view words = "the largest that fits is ";
  ASSERT_THAT(message, HasSubstr(words));
  const int largest = std::stoi(message.substr(message.find(words) + words.size()));
  EXPECT_EQ(card.plan({.max_model_len = largest}).limits.max_length, largest);
  EXPECT_EQ(card.refusal({.max_model_len = largest + 1}).find("Not enough memory"), 0);
  EXPECT_THAT(card.refusal({.max_model_len = 262145}),
              testing::AllOf(HasSubstr("own window is 262144"), HasSubstr("--yarn-factor")));
  EXPECT_THAT(card.refusal({.max_model_len = 262145}), HasSubstr(std::to_string(largest)));
}

TEST(MemoryPlan, PointsToOtherCardsWhereThereAreSome) {
  Card card("Qwen3.5-27B", 24);
  EXPECT_THAT(card.refusal(), testing::Not(HasSubstr("--tensor-parallel-size")));
  card.backend.own_traits.num_cards = 4;
  EXPECT_THAT(card.refusal(), HasSubstr("--tensor-parallel-size"));
}

TEST(MemoryPlan, NamesWhatIsWrong) {
  EXPECT_THAT(Card("Qwen3.5-27B", 24).refusal(), HasSubstr("the model's weights take 5"));
  const Card card("Qwen3.5-9B", 24);
  EXPECT_THAT(card.refusal({.gpu_memory_utilization = 0.5}), HasSubstr("--gpu-memory-utilization is 0.5"));
  EXPECT_THAT(card.refusal({.gpu_memory_utilization = 1.5}), HasSubstr("at most 1"));
  EXPECT_THAT(card.refusal({.max_num_seqs = 256}), HasSubstr("Set --max-num-seqs below"));
  EXPECT_THAT(card.refusal({.max_num_seqs = 0}), HasSubstr("--max-num-seqs must be"));
  EXPECT_THAT(card.refusal({.max_num_seqs = 9, .max_num_batched_tokens = 8}),
              HasSubstr("at least --max-num-seqs"));
  EXPECT_THAT(card.refusal({.max_model_len = 0}), HasSubstr("--max-model-len must be"));
  EXPECT_THAT(card.refusal({.kv_cache_memory_bytes = 1000}), HasSubstr("one page"));
  EXPECT_THAT(card.refusal({.kv_cache_memory_bytes = ~size_t{0}}), HasSubstr("Not enough memory"));
}

TEST(MemoryPlan, AnFp8CacheHoldsTwiceTheTokens) {
  const Card card("QwQ-32B", 80);
  EXPECT_NEAR(card.plan({.kv_format = KvFormat::kFp8}).cache.num_pages, 2 * card.plan().cache.num_pages, 2);
}

TEST(MemoryPlan, TheMtpLayerIsLoadedOnlyWhereItIsUsedAndFits) {
  const auto has_layer = [](const Card& card, const EngineOptions& options) {
    return card.plan(options).limits.has_mtp_layer;
  };
  const Card card("Qwen3.5-9B", 24);
  EXPECT_TRUE(has_layer(card, {}));
  EXPECT_FALSE(has_layer(card, {.speculation = {{DraftMethod::kOff}}}));
  EXPECT_FALSE(has_layer(card, {.speculation = {{DraftMethod::kCopy}}}));
  const int longest = card.plan({.speculation = {{DraftMethod::kOff}}}).limits.max_length;
  EXPECT_FALSE(has_layer(card, {.max_model_len = longest}));
  EXPECT_THAT(card.refusal({.max_model_len = longest, .speculation = {{DraftMethod::kMtp}}}),
              HasSubstr("Not enough memory"));
  EXPECT_FALSE(has_layer(Card("QwQ-32B", 80), {.speculation = {{DraftMethod::kMtp}}}));
}

TEST(MemoryPlan, AnMtpLayerThatNobodyAskedForLeavesHalfTheWindow) {
  Card card("Qwen3.5-4B", 12);
  int num_with_layer = 0;
  for (size_t free_bytes = 9 * kGiB; free_bytes < 12 * kGiB; free_bytes += kGiB / 8) {
    card.backend.own_memory.free_bytes = free_bytes;
    const StepLimits limits = card.plan().limits;
    EXPECT_GE(2 * limits.max_length, card.plan({.speculation = {{DraftMethod::kOff}}}).limits.max_length);
    num_with_layer += limits.has_mtp_layer ? 1 : 0;
  }
  EXPECT_GT(num_with_layer, 0);
}

TEST(MemoryPlan, TheTowerIsCountedAndItsPicturesShrinkToFit) {
  const VisionConfig tower{{1152, 16, 72, 4304, 4096}, 27};
  Card card("Qwen3.5-9B", 80);
  card.backend.own_traits.has_own_memory = true;
  const MemoryPlan blind = card.plan();
  card.tower = &tower;
  const MemoryPlan plan = card.plan();
  EXPECT_EQ(plan.max_picture_tokens, 16384);
  EXPECT_EQ(plan.footprint.weight_bytes, blind.footprint.weight_bytes + vision_weight_bytes(tower));
  EXPECT_EQ(plan.vision.scratch_bytes, card.backend.vision_bytes(tower.shape, 65536));
  EXPECT_GE(plan.vision.cache_bytes, unready_bytes(16384, 4096));
  EXPECT_LE(plan.total_bytes(), 72 * kGiB);
  EXPECT_LT(plan.kv_bytes(), blind.kv_bytes());
  EXPECT_EQ(card.plan({.language_model_only = true}).total_bytes(), blind.total_bytes());
  EXPECT_EQ(card.plan({.language_model_only = true}).max_picture_tokens, 0);
  EXPECT_EQ(card.plan({.max_model_len = 4096}).max_picture_tokens, 2048);
  EXPECT_THAT(card.refusal({.max_picture_tokens = 0}), HasSubstr("--max-picture-tokens must be"));

  card.backend.own_memory = {24 * kGiB, 24 * kGiB};
  EXPECT_THAT(card.plan().max_picture_tokens, testing::AllOf(testing::Ge(1024), testing::Lt(16384)));
  card.backend.own_memory = {100 * kGiB, 18 * kGiB + kGiB / 4};
  EXPECT_THAT(card.refusal(), HasSubstr("--language-model-only would save"));
  EXPECT_EQ(card.refusal({.language_model_only = true}), "none");

  card.backend.own_memory = {64 * kGiB, 64 * kGiB};
  card.backend.own_traits = {"a CPU", 1, 512, 32, 1024, false, true};
  EXPECT_EQ(card.plan().max_picture_tokens, 1024);
  EXPECT_EQ(card.plan({.max_picture_tokens = 5000}).max_picture_tokens, 5000);
}

TEST(MemoryPlan, ThePrefixCacheKeepsToItsBytesOnTheHost) {
  Card card("Qwen3.5-0.8B", 24);
  card.backend.own_traits.has_own_memory = true;
  const MemoryPlan spilling = card.plan({.prefix_cache_bytes = kGiB / 4});
  const CacheSizes& spilled = spilling.cache;
  EXPECT_EQ(spilling.limits.num_host_slots, spilled.num_host_slots);
  EXPECT_EQ(spilling.limits.num_host_pages, spilled.num_host_pages);
  EXPECT_GT(spilled.num_host_slots, 0);
  const size_t bytes =
      spilled.num_host_slots * spilled.slot_bytes + spilled.num_host_pages * spilled.page_bytes;
  EXPECT_LT(kGiB / 4 - bytes, spilled.page_bytes);
  EXPECT_THAT(card.refusal({.prefix_cache_bytes = kGiB << 20}), HasSubstr("--prefix-cache-bytes"));

  card.backend.own_traits = {.default_max_rows = 512, .default_num_slots = 32, .grows_on_demand = true};
  EXPECT_EQ(card.plan({.prefix_cache_bytes = kGiB}).cache.max_idle_bytes, kGiB);
  EXPECT_LT(card.plan().cache.max_idle_bytes, 6 * kGiB);
  EXPECT_GT(card.plan({.max_num_seqs = 1}).limits.num_slots, 32);
  EXPECT_EQ(card.plan({.max_num_seqs = 1, .enable_prefix_caching = false}).limits.num_slots, 1);
}

TEST(MemoryPlan, AnyPlanFitsHonoursItsOptionsAndCanBeScheduled) {
  std::mt19937 random(1);
  const auto maybe = [&](int most) {
    return random() % 3 == 0 ? std::optional(1 + static_cast<int>(random() % most)) : std::nullopt;
  };
  int num_plans = 0;
  for (const char* name : {"Qwen3.5-0.8B", "Qwen3.5-27B-FP8", "Qwen3-0.6B", "QwQ-32B"}) {
    Card card(name, 1);
    for (int i = 0; i < 100; ++i) {
      card.backend.own_traits.grows_on_demand = i % 2 == 0;
      card.backend.own_memory = {100 * kGiB, (random() % 1000) * kGiB / 10 >> (random() % 4)};
      EngineOptions options{maybe(40000), maybe(300), maybe(2000)};
      if (const auto megabytes = maybe(2000)) options.kv_cache_memory_bytes = size_t{1000000} * *megabytes;
      if (card.refusal(options) != "none") continue;
      ++num_plans;
      const MemoryPlan plan = card.plan(options);
      const StepLimits& limits = plan.limits;
      EXPECT_LE(plan.total_bytes(), card.backend.own_memory.free_bytes);
      EXPECT_LE(plan.kv_bytes(), options.kv_cache_memory_bytes.value_or(plan.kv_bytes()));
      EXPECT_EQ(limits.max_length, options.max_model_len.value_or(limits.max_length));
      EXPECT_EQ(plan.max_sequences, options.max_num_seqs.value_or(plan.max_sequences));
      EXPECT_GE(limits.num_slots, plan.max_sequences);
      EXPECT_EQ(limits.max_rows, options.max_num_batched_tokens.value_or(limits.max_rows));
      EXPECT_GE(plan.cache.num_pages, pages_for(limits.max_length));
      EXPECT_TRUE(
          std::ranges::is_sorted(std::array{1, plan.max_sequences, limits.max_logit_rows, limits.max_rows}));
    }
  }
  EXPECT_GT(num_plans, 100);
}

class EngineTest : public testing::TestWithParam<int> {
 protected:
  EngineTest() { backend_.own_traits.max_steps_in_flight = GetParam(); }

  std::unique_ptr<Engine> start() {
    return std::make_unique<Engine>(
        backend_, model_.config(), model_.tensors(), [] { return Vocabulary(); }, EngineOptions{200}, nullptr,
        &hash_tower());
  }

  static std::future<Transcript> submit(Engine& engine, TokenId prompt, int max_tokens,
                                        RequestId* id = nullptr, std::vector<MediaSpan> media = {}) {
    const auto state = std::make_shared<std::pair<Transcript, std::promise<Transcript>>>();
    std::future<Transcript> reply = state->second.get_future();
    const Request request{.prompt = {prompt},
                          .max_tokens = max_tokens,
                          .sampling = {.temperature = 0},
                          .media = std::move(media)};
    const RequestId submitted = engine.submit(request, [state](const Output& output) {
      state->first.add(output);
      if (output.finish != Finish::kNone) state->second.set_value(state->first);
    });
    if (id != nullptr) *id = submitted;
    return reply;
  }

  const Checkpoint model_{"tiny-model/model", LoadFormat::kDummy};
  HashBackend backend_;
};
INSTANTIATE_TEST_SUITE_P(StepsInFlight, EngineTest, testing::Values(1, 2));

TEST_P(EngineTest, WarmsUpOnlyAnAsynchronousBackEndWithItsLargestAndSmallestSteps) {
  std::set<std::pair<size_t, size_t>> shapes;  // sequences and rows
  backend_.on_step = [&](const StepPlan& plan) { shapes.emplace(plan.sequences.size(), plan.tokens.size()); };
  start();
  for (const std::pair<size_t, size_t> shape : {std::pair(1, 64), {1, 1}, {2, 2}, {4, 4}}) {
    EXPECT_EQ(shapes.contains(shape), GetParam() == 2);
  }
}

TEST_P(EngineTest, ManyThreadsSubmitAndCancel) {
  const auto engine = start();
  const auto work = [&](TokenId first) {
    for (TokenId prompt = first; prompt < first + 20; ++prompt) {
      RequestId id = 0;
      auto doomed = submit(*engine, prompt, 100, &id);
      auto kept = submit(*engine, prompt, 100);
      engine->cancel(id);
      const std::vector<TokenId> whole = kept.get().tokens;
      const std::vector<TokenId> part = doomed.get().tokens;
      EXPECT_EQ(whole, submit(*engine, prompt, 100).get().tokens);
      EXPECT_TRUE(std::ranges::mismatch(part, whole).in1 == part.end());
    }
  };
  std::vector<std::jthread> threads;
  for (const TokenId first : {0, 100, 200, 300}) threads.emplace_back(work, first);
}

TEST_P(EngineTest, ADecodeThatBlocksDelaysNobodyAndIsStoppedByCancellingOrShuttingDown) {
  auto engine = start();
  std::array<std::promise<void>, 2> begun;
  std::array<std::promise<void>, 2> stopped;
  std::array<RequestId, 2> ids{};
  std::array<std::future<Transcript>, 2> blocked;
  for (const int i : {0, 1}) {
    MediaSpan span = grey_picture(0, 1, 1, i);
    span.decode = [&, i](const std::stop_token& stop) -> MediaPixels {
      begun[i].set_value();
      while (!stop.stop_requested()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
      stopped[i].set_value();
      throw InvalidRequest("It was stopped.");
    };
    blocked[i] = submit(*engine, kPadToken, 5, &ids[i], {span});
    begun[i].get_future().wait();
  }
  const Transcript other = submit(*engine, kPadToken, 5, nullptr, {grey_picture(0, 1, 1, 2)}).get();
  EXPECT_EQ(other.finish, Finish::kLength);
  EXPECT_EQ(other.savings.encoded_media, 1);
  // So a watchdog does not take the wait for a hang.
  for (int i = 0; i < 60'000 && engine->load().has_work; ++i)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  EXPECT_FALSE(engine->load().has_work);
  EXPECT_EQ(engine->load().num_running, 2);
  engine->cancel(ids[0]);
  stopped[0].get_future().wait();
  EXPECT_EQ(blocked[0].get().finish, Finish::kCancelled);
  engine.reset();
  EXPECT_THAT(blocked[1].get().detail, HasSubstr("shutting down"));
}

TEST_P(EngineTest, AHandlerCanCancelItsOwnRequestWithinAStep) {
  const auto engine = start();
  std::promise<RequestId> id;
  std::promise<void> ended;
  Transcript reply;
  id.set_value(engine->submit({.prompt = {1}, .seed = 1}, [&](const Output& output) {
    reply.add(output);
    if (output.finish != Finish::kNone) return ended.set_value();
    if (reply.tokens.size() == 3) engine->cancel(id.get_future().get());
  }));
  ended.get_future().wait();
  EXPECT_EQ(reply.finish, Finish::kCancelled);
  EXPECT_LE(reply.tokens.size(), 3 + kMaxDrafts);
}

TEST_P(EngineTest, AFaultOfTheBackEndFailsEveryRequestAndIsReported) {
  const auto engine = start();
  std::promise<void> submitted;
  std::promise<std::string> reported;
  engine->on_failure([&](const std::string& message) { reported.set_value(message); });
  backend_.on_step = [&](const StepPlan&) {
    submitted.get_future().wait();
    throw Error("the card fell out");
  };
  std::vector<std::future<Transcript>> replies(10);
  for (auto& reply : replies) reply = submit(*engine, 1, 100);
  EXPECT_EQ(engine->failure(), std::nullopt);
  submitted.set_value();

  for (auto& future : replies) {
    const Transcript reply = future.get();
    EXPECT_EQ(reply.finish, Finish::kError);
    EXPECT_THAT(reply.detail, HasSubstr("the card fell out"));
  }
  EXPECT_EQ(reported.get_future().get(), engine->failure());
  EXPECT_THAT([&] { submit(*engine, 1, 1); }, ThrowsMessage<Error>(HasSubstr("the card fell out")));
  std::string late;
  engine->on_failure([&](const std::string& message) { late = message; });
  EXPECT_EQ(late, engine->failure());
}

TEST_P(EngineTest, ShuttingDownEndsEveryRequestAndWaitsForTheDevice) {
  auto engine = start();
  backend_.on_step = [](const StepPlan&) { std::this_thread::sleep_for(std::chrono::milliseconds(10)); };
  std::vector<std::future<Transcript>> replies(10);
  for (auto& reply : replies) reply = submit(*engine, 1, 199);
  replies.front().wait_for(std::chrono::milliseconds(30));
  engine.reset();
  EXPECT_EQ(backend_.num_steps_in_flight(), 0);
  for (auto& reply : replies) EXPECT_THAT(reply.get().detail, HasSubstr("shutting down"));
}

}  // namespace
}  // namespace qwick
