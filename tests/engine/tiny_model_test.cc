// The scheduler and the real back end together, held to the reference's replies on the tiny model.

#include <cmath>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "backend/device.h"
#include "checkpoint/checkpoint.h"
#include "engine/step_loop.h"
#include "tests/engine/transcript.h"

namespace qwick {
namespace {

constexpr TokenId kImageToken = 2002;
constexpr TokenId kVideoToken = 2003;
// transformers in BF16 moves the cases' log-probabilities by up to this much.
constexpr float kLogprobTolerance = 0.28F;

struct Case {
  std::vector<TokenId> prompt;
  std::vector<TokenId> output;
};

std::vector<Case> text_cases(size_t max_length) {
  std::vector<Case> cases;
  std::ifstream file("tiny-model/cases.jsonl");
  for (std::string line; std::getline(file, line);) {
    const auto json = nlohmann::json::parse(line);
    const Case next{json.at("prompt_ids"), json.at("output_ids")};
    const auto is_picture = [](TokenId token) { return token == kImageToken || token == kVideoToken; };
    if (std::ranges::none_of(next.prompt, is_picture) &&
        next.prompt.size() + next.output.size() < max_length) {
      cases.push_back(next);
    }
  }
  EXPECT_GT(cases.size(), 20);
  return cases;
}

Device test_device() {
  const char* name = std::getenv("QWICK_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? Device::kCuda : Device::kCpu;
}

class TinyModel {
 public:
  TinyModel(const StepLimits& limits, int num_pages)
      : decoder_(*backend_, model_.config(), model_.tensors(), limits, num_pages),
        rules_{model_.config().vocab_size, limits.max_length, {nullptr, model_.config().end_tokens}},
        scheduler_(limits, num_pages) {}

  // Serves the requests at once, in caches full of NaN.
  std::vector<Transcript> serve(const std::vector<Request>& requests) {
    decoder_.poison_caches();
    std::vector<Transcript> replies(requests.size());
    for (size_t i = 0; i < requests.size(); ++i) {
      const auto record = [&replies, i](const Output& output) { replies[i].add(output); };
      scheduler_.add(i, std::make_shared<const Job>(requests[i], record, rules_));
    }
    const int max_steps_in_flight = backend_->traits().max_steps_in_flight;
    while (!scheduler_.is_idle()) run_step(scheduler_, decoder_, *backend_, max_steps_in_flight);
    return replies;
  }

  void check(std::span<const Case> cases) {
    std::vector<Request> requests;
    for (const Case& each : cases) {
      requests.push_back(
          {.prompt = each.prompt, .max_tokens = std::ssize(each.output) + 1, .sampling = {.temperature = 0}});
    }
    const std::vector<Transcript> replies = serve(requests);
    for (size_t i = 0; i < cases.size(); ++i) {
      EXPECT_EQ(replies[i].tokens, cases[i].output);
      EXPECT_EQ(replies[i].finish, Finish::kEndToken) << replies[i].detail;
    }
  }

 private:
  const Checkpoint model_{"tiny-model/model"};
  const std::unique_ptr<Backend> backend_ = open_backend({.device = test_device()});
  Decoder decoder_;
  const ModelRules rules_;
  Scheduler scheduler_;
};

TEST(TinyModel, Alone) {
  TinyModel model({512, 1, 1, 32768}, 512);
  for (const Case& each : text_cases(32768)) model.check({&each, 1});
}

TEST(TinyModel, Batched) { TinyModel({512, 32, 32, 1024}, 512).check(text_cases(1024)); }

TEST(TinyModel, InSmallChunks) { TinyModel({13, 3, 3, 512}, 32).check(text_cases(512)); }

// Four replies start with a page each, and need at least twelve of the seven pages by their end.
TEST(TinyModel, PreemptedRepliesKeepTheirTokensAndSeeds) {
  std::vector<Case> cases = text_cases(1024);
  const Case longest = std::ranges::max(cases, {}, [](const Case& each) { return each.output.size(); });
  ASSERT_GT(longest.output.size(), 2 * kPageTokens);
  const int length = static_cast<int>(longest.prompt.size() + longest.output.size()) + 1;
  TinyModel model({64, 4, 4, length}, 7);
  model.check(std::vector(4, longest));

  // The biases choose eight tokens and the noise chooses among them, so that rounding decides nothing.
  Request request{.prompt = longest.prompt,
                  .sampling = {.temperature = 1000, .top_k = 8, .frequency_penalty = 0.25},
                  .seed = 1,
                  .ignore_eos = true};
  for (TokenId token = 100; token < 108; ++token) request.logit_biases.push_back({token, 100});
  const std::vector<TokenId> alone = model.serve({request})[0].tokens;
  for (const Transcript& reply : model.serve(std::vector(4, request))) EXPECT_EQ(reply.tokens, alone);
}

TEST(TinyModel, ScoringAReplyGivesTheLogprobsOfGeneratingIt) {
  TinyModel model({64, 7, 2, 512}, 16);
  // With the end token ignored, the reply goes on into text that the model is unsure of.
  const Request generate{.prompt = text_cases(512).front().prompt,
                         .max_tokens = 60,
                         .sampling = {.temperature = 3},
                         .seed = 1,
                         .ignore_eos = true,
                         .num_top_logprobs = 0};
  const Transcript generated = model.serve({generate})[0];
  Request score{.prompt = generate.prompt, .max_tokens = 0, .num_top_prompt_logprobs = 0};
  score.prompt.insert(score.prompt.end(), generated.tokens.begin(), generated.tokens.end());
  const Transcript scored = model.serve({score})[0];

  ASSERT_EQ(scored.prompt_logprobs.size(), score.prompt.size() - 1);
  EXPECT_LT(std::ranges::min(generated.logprobs), -3);
  for (size_t i = 0; i < generated.logprobs.size(); ++i) {
    EXPECT_NEAR(scored.prompt_logprobs[generate.prompt.size() - 1 + i], generated.logprobs[i],
                kLogprobTolerance);
  }
}

}  // namespace
}  // namespace qwick
