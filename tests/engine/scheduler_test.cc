#include "engine/scheduler.h"

#include <numeric>
#include <random>

#include "tests/engine/hash_backend.h"
#include "tests/engine/transcript.h"

namespace qwick {
namespace {

constexpr int kVocabulary = 200;
constexpr TokenId kEndToken = 7;

// A scheduler on a hash, stepped by hand.
struct Rig {
  Rig(const StepLimits& step_limits, int page_count, int max_steps_in_flight)
      : limits(step_limits),
        num_pages(page_count),
        rules{kVocabulary, limits.max_length, {nullptr, {kEndToken}}} {
    backend.own_traits.max_steps_in_flight = max_steps_in_flight;
    backend.configure({.vocab_size = kVocabulary}, limits);
    backend.make_kv_cache(num_pages);
  }

  RequestId add(const Request& request) {
    auto& choices = replies.emplace_back(request.num_choices);
    const auto record = [&choices](const Output& output) { choices.at(output.choice).add(output); };
    scheduler.add(replies.size() - 1, std::make_shared<const Job>(request, record, rules));
    return replies.size() - 1;
  }

  void step() {
    while (scheduler.num_steps_in_flight() < backend.own_traits.max_steps_in_flight) {
      const StepPlan* plan = scheduler.plan_step();
      if (plan == nullptr) break;
      backend.begin_step(*plan);
      plans.push_back(*plan);
    }
    scheduler.finish_step(backend.collect_step());
    check_space();
  }

  void finish() {
    while (!scheduler.is_idle()) step();
    EXPECT_EQ(scheduler.space().num_free_slots(), limits.num_slots);
    EXPECT_EQ(scheduler.space().num_free_pages(), num_pages);
    EXPECT_EQ(backend.num_steps_in_flight(), 0);
  }

  void check_space() const {
    const CacheSpace& space = scheduler.space();
    int num_held = 0;
    int num_open = 0;
    for (int32_t slot = 0; slot < limits.num_slots; ++slot) {
      num_held += static_cast<int>(space.pages(slot).size());
      num_open += space.pages(slot).empty() ? 0 : 1;
    }
    ASSERT_EQ(num_held + space.num_free_pages(), num_pages);
    ASSERT_EQ(num_open + space.num_free_slots(), limits.num_slots);
  }

  int count(int (*of_plan)(const StepPlan&)) const {
    return std::transform_reduce(plans.begin(), plans.end(), 0, std::plus(), of_plan);
  }
  int num_rows() const {
    return count([](const StepPlan& plan) { return static_cast<int>(plan.tokens.size()); });
  }
  int num_starts() const {
    return count([](const StepPlan& plan) {
      return static_cast<int>(std::ranges::count(plan.sequences, 1, &StepSequence::starts));
    });
  }

  StepLimits limits;
  int num_pages;
  ModelRules rules;
  HashBackend backend;
  std::deque<std::vector<Transcript>> replies;  // by request, then by choice
  std::vector<StepPlan> plans;
  Scheduler scheduler{limits, num_pages};
};

Request plain(int prompt_size, int max_tokens) {
  return {.prompt = std::vector<TokenId>(prompt_size, 1),
          .max_tokens = max_tokens,
          .sampling = {.temperature = 0},
          .ignore_eos = true};
}

// What one choice must be, worked out with no scheduler, steps or pages.
Transcript served_alone(const Request& request, int choice, int max_length) {
  Transcript reply{.finish = Finish::kLength};
  std::vector<TokenId> context = request.prompt;
  for (size_t i = 1; request.num_top_prompt_logprobs && i < context.size(); ++i) {
    const LogitRow row{.target = context[i], .num_top_logprobs = request.num_top_prompt_logprobs.value_or(0)};
    const TokenResult score = hash_model(std::span(context).first(i), row, {}, {}, kVocabulary);
    if (score.is_finite == 0) return {.finish = Finish::kError};
    reply.prompt_logprobs.push_back(score.logprob);
  }

  LogitRow row{.num_top_logprobs = request.num_top_logprobs.value_or(-1), .sampling = request.sampling};
  row.sampling.seed = random_bits(request.seed.value_or(0), choice);
  TokenCounts counts;
  for (const TokenId token : context) counts[token] = kInPrompt;
  while (std::ssize(reply.tokens) < request.max_tokens.value_or(max_length) &&
         std::ssize(context) < max_length && reply.finish == Finish::kLength) {
    const TokenResult result = hash_model(context, row, request.logit_biases, counts, kVocabulary);
    if (result.is_finite == 0) {
      if (reply.tokens.empty()) reply.prompt_logprobs.clear();
      reply.finish = Finish::kError;
      break;
    }
    context.push_back(result.token);
    ++counts[result.token];
    reply.tokens.push_back(result.token);
    reply.logprobs.push_back(result.logprob);
    if (std::ranges::count(request.stop_tokens, result.token) > 0) reply.finish = Finish::kStopToken;
    if (result.token == kEndToken && !request.ignore_eos) reply.finish = Finish::kEndToken;
  }
  return reply;
}

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}
  int between(int lowest, int highest) {
    return lowest + static_cast<int>(random_() % (highest - lowest + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

 private:
  std::mt19937 random_;
};

Request random_request(Dice& dice, int max_length) {
  Request request{.seed = dice.between(0, 1000), .ignore_eos = !dice.one_in(4)};
  request.prompt.resize(dice.between(1, dice.one_in(3) ? max_length - 1 : 10));
  for (TokenId& token : request.prompt) token = dice.between(0, kVocabulary - 1);
  if (!dice.one_in(4)) request.max_tokens = dice.between(0, dice.one_in(3) ? 3 : max_length);
  if (dice.one_in(4)) request.num_choices = dice.between(2, 4);
  if (dice.one_in(3)) request.sampling.temperature = 0;
  if (dice.one_in(2)) request.sampling.frequency_penalty = 1;
  if (dice.one_in(3)) request.logit_biases = {{dice.between(0, 9), 5}, {dice.between(10, 19), -5}};
  if (dice.one_in(4)) request.stop_tokens = {dice.between(0, kVocabulary - 1), kEndToken};
  if (dice.one_in(3)) request.num_top_logprobs = dice.between(0, kMaxTopLogprobs);
  if (dice.one_in(4)) request.num_top_prompt_logprobs = dice.between(0, kMaxTopLogprobs);
  return request;
}

class SchedulerTest : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(StepsInFlight, SchedulerTest, testing::Values(1, 2));

TEST_P(SchedulerTest, EveryReplyInARandomMixIsTheOneServedAlone) {
  std::map<Finish, int> num_finishes;
  int num_recomputed = 0;  // with penalties
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    StepLimits limits{.num_slots = dice.between(1, 8), .max_length = dice.between(20, 500)};
    limits.max_rows = limits.num_slots + dice.between(0, dice.one_in(2) ? 4 : 150);
    limits.max_logit_rows = dice.between(limits.num_slots, limits.max_rows);
    Rig rig(limits, pages_for(limits.max_length) + dice.between(0, 8), GetParam());

    std::vector<Request> requests;
    while (requests.size() < 20 || !rig.scheduler.is_idle()) {
      while (requests.size() < 20 && dice.one_in(3)) {
        rig.add(requests.emplace_back(random_request(dice, limits.max_length)));
      }
      if (!requests.empty() && dice.one_in(200)) {
        const RequestId id = dice.between(0, static_cast<int>(requests.size()) - 1);
        const int choice = dice.between(0, requests[id].num_choices - 1);
        rig.scheduler.cancel(id, dice.one_in(2) ? std::optional(choice) : std::nullopt);
        ASSERT_NE(rig.replies[id][choice].finish, Finish::kNone);
      }
      if (!rig.scheduler.is_idle()) rig.step();
    }
    rig.finish();

    for (size_t id = 0; id < requests.size(); ++id) {
      for (int choice = 0; choice < requests[id].num_choices; ++choice) {
        const Transcript& reply = rig.replies[id][choice];
        Transcript expected = served_alone(requests[id], choice, limits.max_length);
        ++num_finishes[reply.finish];
        if (reply.finish == Finish::kCancelled) {
          ASSERT_LE(reply.tokens.size(), expected.tokens.size());
          expected.tokens.resize(reply.tokens.size());
        } else {
          ASSERT_EQ(reply.finish, expected.finish);
          ASSERT_EQ(reply.logprobs, expected.logprobs);
          ASSERT_EQ(reply.prompt_logprobs, expected.prompt_logprobs);
        }
        ASSERT_EQ(reply.tokens, expected.tokens);
      }
    }
    for (const StepPlan& plan : rig.plans) {
      for (const HistoryReset& reset : plan.history_resets)
        num_recomputed += reset.num_output_tokens > 0 ? 1 : 0;
    }
  }
  EXPECT_GT(num_recomputed, 100);
  for (const Finish finish :
       {Finish::kEndToken, Finish::kStopToken, Finish::kLength, Finish::kCancelled, Finish::kError}) {
    EXPECT_GT(num_finishes[finish], 20);
  }
}

TEST_P(SchedulerTest, APromptOfMaxRowsIsOneStepAndNoRowIsWasted) {
  Rig rig({128, 4, 4, 1000}, 100, GetParam());
  rig.add(plain(128, 5));
  rig.step();
  EXPECT_EQ(rig.replies[0][0].tokens.size(), 1);
  rig.finish();
  EXPECT_EQ(rig.num_rows(), 128 + 4);
  EXPECT_EQ(rig.plans[1].tokens[0] == kLastSampled, GetParam() == 2);
}

TEST_P(SchedulerTest, RepliesGoOnAndAShortRequestStartsDuringALongPrefill) {
  Rig rig({64, 4, 4, 5000}, 200, GetParam());
  const RequestId running = rig.add(plain(3, 100));
  rig.step();
  const RequestId lengthy = rig.add(plain(4000, 1));
  for (int i = 0; i < 5; ++i) rig.step();
  const RequestId brief = rig.add(plain(20, 1));
  for (int i = 0; i < GetParam(); ++i) rig.step();
  EXPECT_EQ(rig.replies[brief][0].finish, Finish::kLength);
  EXPECT_EQ(rig.replies[running][0].tokens.size(), 6 + GetParam());
  EXPECT_TRUE(rig.replies[lengthy][0].tokens.empty());
  EXPECT_EQ(rig.plans.back().tokens.size(), 64);
}

TEST_P(SchedulerTest, AStreamOfShortRequestsDoesNotStarveALongOne) {
  for (const bool scores : {false, true}) {
    Rig rig({64, 16, 16, 1000}, 200, GetParam());
    Request lengthy = plain(320, 1);
    if (scores) lengthy.num_top_prompt_logprobs = 0;
    rig.add(lengthy);
    for (int i = 0; i < 320 / (scores ? 8 : 32); ++i) {
      for (int j = 0; j < 20; ++j) rig.add(plain(4, 1));
      rig.step();
    }
    EXPECT_EQ(rig.replies[0][0].finish, Finish::kLength);
  }
}

TEST_P(SchedulerTest, CancellingFreesTheSlotWithinAStep) {
  for (const int prompt_size : {5, 900}) {
    Rig rig({64, 1, 1, 1000}, 20, GetParam());
    rig.add(plain(prompt_size, 50));
    rig.add(plain(prompt_size, 50));
    for (int i = 0; i < 3; ++i) rig.step();
    const size_t num_planned = rig.plans.size();
    rig.scheduler.cancel(1);
    rig.scheduler.cancel(0);
    rig.finish();
    EXPECT_EQ(rig.plans.size(), num_planned);
    EXPECT_EQ(rig.replies[0][0].finish, Finish::kCancelled);
    EXPECT_EQ(rig.replies[1][0].finish, Finish::kCancelled);
  }
}

TEST_P(SchedulerTest, TheYoungestIsPreempted) {
  Rig rig({64, 4, 4, 256}, 4, GetParam());
  rig.add(plain(1, 255));
  rig.add(plain(2, 254));
  while (rig.replies[0][0].finish == Finish::kNone) rig.step();
  EXPECT_EQ(rig.plans.size(), 255);
  rig.finish();
  EXPECT_EQ(rig.num_starts(), 3);
  EXPECT_EQ(rig.replies[1][0].tokens, served_alone(plain(2, 254), 0, 256).tokens);
}

TEST_P(SchedulerTest, HistoriesTooLongForOneStepTakeTwo) {
  Rig rig({64, 4, 4, 100}, 10, GetParam());
  std::vector<Request> requests = {plain(90, 5), plain(80, 5)};
  for (Request& request : requests) {
    request.sampling.repetition_penalty = 2;
    rig.add(request);
  }
  rig.finish();
  EXPECT_EQ(rig.plans.at(2).tokens.size(), 90 + 80 - 2 * 64 - 1);
  for (const int id : {0, 1}) EXPECT_EQ(rig.replies[id][0].tokens, served_alone(requests[id], 0, 100).tokens);
}

TEST(Scheduler, ChoicesAndUnseededRequestsDiffer) {
  Rig rig({64, 4, 4, 100}, 10, 1);
  const Request request{.prompt = {1}, .max_tokens = 10, .num_choices = 2, .ignore_eos = true};
  rig.add(request);
  rig.add(request);
  rig.finish();
  EXPECT_NE(rig.replies[0][0].tokens, rig.replies[0][1].tokens);
  EXPECT_NE(rig.replies[0][0].tokens, rig.replies[1][0].tokens);
}

TEST(Scheduler, SamplingAtTheEdgesOfItsRangeReachesTheBackEndTamed) {
  Rig rig({64, 4, 4, 100}, 10, 1);
  for (const Sampling& sampling : {Sampling{.temperature = 1e-30F}, Sampling{.top_p = 0},
                                   Sampling{.top_k = -1}, Sampling{.top_k = 1 << 30}}) {
    rig.add({.prompt = {1}, .max_tokens = 1, .sampling = sampling});
  }
  rig.finish();
  const std::vector<LogitRow>& rows = rig.plans.at(0).logit_rows;
  EXPECT_EQ(rows.at(0).sampling.temperature, 0);
  EXPECT_EQ(rows.at(1).sampling.temperature, 0);
  EXPECT_EQ(rows.at(2).sampling.top_k, 0);
  EXPECT_EQ(rows.at(3).sampling.top_k, 0);
}

}  // namespace
}  // namespace qwick
