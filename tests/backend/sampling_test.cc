#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <set>

#include "tests/backend/models.h"
#include "tests/backend/planner.h"
#include "tests/backend/reference.h"
#include "tests/backend/rig.h"

namespace qwick::checks {
namespace {

constexpr int kSmallVocabulary = 1003;
constexpr int kQwenVocabulary = 248320;
constexpr int kMaxLength = 256;

// One row of a step. Those of a slot are consecutive, and only its last may sample.
struct Draw {
  int slot = 0;
  std::vector<float> logits;
  Sampling sampling;
  std::vector<LogitBias> biases;
  int num_top_logprobs = -1;
  TokenId target = kSample;
};

std::string describe(const Draw& draw) {
  const Sampling& s = draw.sampling;
  return fmt::format("slot {} T={} k={} p={} min_p={} penalties={},{},{} biases={} top={} target={}",
                     draw.slot, s.temperature, s.top_k, s.top_p, s.min_p, s.presence_penalty,
                     s.frequency_penalty, s.repetition_penalty, draw.biases.size(), draw.num_top_logprobs,
                     draw.target);
}

// Returns what is wrong, if anything.
std::string check_logprobs(const Draw& draw, const TokenResult& result) {
  const std::vector<double> logprobs = log_softmax(draw.logits);
  // An FP32 sum over the vocabulary, and the rounding of the difference.
  const auto is_near = [](double actual, double exact) {
    return std::abs(actual - exact) <= 1e-4 + 1e-6 * std::abs(exact);
  };
  if (!is_near(result.logprob, logprobs[result.token])) {
    return fmt::format("logprob {} for {}", result.logprob, logprobs[result.token]);
  }
  std::vector<float> largest(draw.num_top_logprobs);
  std::ranges::partial_sort_copy(draw.logits, largest, std::greater{});
  std::set<TokenId> listed;
  for (int i = 0; i < draw.num_top_logprobs; ++i) {
    const TokenId token = result.top_tokens[i];
    const bool is_new = token >= 0 && token < std::ssize(logprobs) && listed.insert(token).second;
    if (!is_new || draw.logits[token] != largest[i] || !is_near(result.top_logprobs[i], logprobs[token])) {
      return fmt::format("top token {} is {}, with logprob {}", i, token, result.top_logprobs[i]);
    }
  }
  return {};
}

std::string check_result(const Draw& draw, const TokenResult& result, const History& history, int position) {
  if (result.token < 0 || result.token >= std::ssize(draw.logits))
    return fmt::format("token {}", result.token);
  const bool is_finite = std::ranges::all_of(draw.logits, [](float logit) { return std::isfinite(logit); });
  if ((result.is_finite != 0) != is_finite) return fmt::format("is_finite is {}", result.is_finite);
  if (!is_finite) return {};
  const std::vector<TokenId> allowed =
      draw.target == kSample ? allowed_draws(draw.logits, draw.sampling, draw.biases, history, position)
                             : std::vector{draw.target};
  if (std::ranges::count(allowed, result.token) == 0) {
    const auto rank = [&](TokenId token) {
      return std::ranges::count_if(draw.logits, [&](float logit) { return logit > draw.logits[token]; });
    };
    return fmt::format("token {} (rank {}) for {} (rank {})", result.token, rank(result.token), allowed[0],
                       rank(allowed[0]));
  }
  return draw.num_top_logprobs < 0 ? "" : check_logprobs(draw, result);
}

// Runs steps with given logits, follows each slot's history, and checks every result.
class Sampler {
 public:
  Sampler(Rig& rig, Verdict& verdict, int num_slots)
      : rig_(rig),
        verdict_(verdict),
        planner_(num_slots, num_slots * kMaxLength / kPageTokens, kMaxLength),
        histories_(num_slots) {}

  // The slot starts again in the next step.
  void restart(int slot, History history) {
    histories_[slot] = std::move(history);
    restarted_.insert(slot);
  }

  std::vector<TokenResult> step(const std::vector<Draw>& draws) {
    const StepPlan plan = plan_step(draws);
    Table logits;
    for (const Draw& draw : draws) logits.append({static_cast<int>(draw.logits.size()), draw.logits});
    rig_.begin(plan);
    rig_.write(logits, rig_.logits());
    std::vector<TokenResult> results = rig_.finish();
    if (results.size() != draws.size()) throw std::runtime_error("the number of results is wrong");

    std::vector<std::string> faults(draws.size());
    parallel_for(draws.size(), [&](int i) {
      const int slot = draws[i].slot;
      faults[i] = check_result(draws[i], results[i], histories_[slot], planner_.length(slot) - 1);
    });
    for (size_t i = 0; i < draws.size(); ++i) {
      if (!faults[i].empty())
        verdict_.fail(fmt::format("step {} row {}", num_steps_, i),
                      faults[i] + " with " + describe(draws[i]));
      if (draws[i].target == kSample) histories_[draws[i].slot].output.push_back(results[i].token);
    }
    ++num_steps_;
    return results;
  }

 private:
  StepPlan plan_step(const std::vector<Draw>& draws) {
    // Odd slots bring a row whose logits are not wanted, so that rows and logit rows differ.
    Step step;
    std::vector<int> rows;
    int num_rows = 0;
    for (const Draw& draw : draws) {
      if (step.empty() || step.back().slot != draw.slot) {
        step.push_back(
            {draw.slot, draw.slot % 2, restarted_.erase(draw.slot) > 0 || planner_.length(draw.slot) == 0});
        num_rows += step.back().num_rows;
      }
      ++step.back().num_rows;
      rows.push_back(num_rows++);
    }
    StepPlan plan = planner_.plan(step);
    for (size_t i = 0; i < draws.size(); ++i) {
      const Draw& draw = draws[i];
      plan.logit_rows.push_back({rows[i], draw.target, draw.num_top_logprobs,
                                 static_cast<int32_t>(plan.biases.size()),
                                 static_cast<int32_t>(draw.biases.size()), draw.sampling});
      plan.biases.insert(plan.biases.end(), draw.biases.begin(), draw.biases.end());
      const bool starts = std::ranges::find(step, draw.slot, &Turn::slot)->starts;
      if (starts && draw.target == kSample && draw.sampling.has_penalties()) reset_history(draw.slot, plan);
    }
    return plan;
  }

  void reset_history(int slot, StepPlan& plan) const {
    const auto& [prompt, output] = histories_[slot];
    std::vector<TokenId>& tokens = plan.history_tokens;
    plan.history_resets.push_back({slot, static_cast<int32_t>(tokens.size()),
                                   static_cast<int32_t>(prompt.size()), static_cast<int32_t>(output.size())});
    tokens.insert(tokens.end(), prompt.begin(), prompt.end());
    tokens.insert(tokens.end(), output.begin(), output.end());
  }

  Rig& rig_;
  Verdict& verdict_;
  Planner planner_;
  std::vector<History> histories_;
  std::set<int> restarted_;
  int num_steps_ = 0;
};

void check_sampling(const std::string& name, int vocab_size, int num_slots,
                    const std::function<void(Sampler&, Verdict&)>& run) {
  ModelConfig config = with_attention({2, 1, 64, 64});
  config.hidden_size = 64;
  config.vocab_size = vocab_size;
  const int max_logit_rows = num_slots + 12;
  on_each_backend(fmt::format("{} of {}", name, vocab_size), config,
                  {max_logit_rows + num_slots, max_logit_rows, num_slots, kMaxLength},
                  [&](Rig& rig, Verdict& verdict) {
                    Sampler sampler(rig, verdict, num_slots);
                    run(sampler, verdict);
                  });
}

// By `kind`: flat, peaked, full of ties, far below zero, all equal, and with the largest at the very end.
std::vector<float> draw_logits(int vocab_size, int kind, Random& random) {
  constexpr int kNumKinds = 7;
  kind %= kNumKinds;
  std::vector<float> logits = random.normals(vocab_size, kind == 3 ? -120 : 0,
                                             kind == 4   ? 0
                                             : kind == 0 ? 1
                                                         : 3);
  if (kind == 2)
    std::ranges::transform(logits, logits.begin(), [](float logit) { return std::round(logit); });
  if (kind == 1 || kind == 6) {
    for (int i = 0; i < 30; ++i) logits[random.below(vocab_size)] = random.normal(17, 1.5F);
  }
  if (kind == 5) logits.back() = std::ranges::max(logits) + 1;
  return logits;
}

// Most filters cut off much of the mass, so that a draw from outside them would be likely.
std::vector<Sampling> filters(int vocab_size) {
  return {{.temperature = 0},
          {},
          {.temperature = 0.6F},
          {.temperature = 1e-5F},
          {.temperature = 0, .top_k = 5, .top_p = 0.5F},
          {.top_k = 1},
          {.temperature = 100, .top_k = 2},
          {.temperature = 2, .top_k = 20},
          {.temperature = 5, .top_k = 300},
          {.temperature = 2, .top_k = vocab_size / 3},
          {.top_k = vocab_size - 1},
          {.top_p = 1e-6F},
          {.top_p = 0.3F},
          {.temperature = 2, .top_p = 0.6F},
          {.temperature = 0.7F, .top_p = 0.95F},
          {.min_p = 1},
          {.min_p = 0.3F},
          {.temperature = 2, .min_p = 0.1F},
          {.temperature = 0.6F, .top_k = 20, .top_p = 0.95F},
          {.temperature = 3, .top_k = 6, .top_p = 0.5F},
          {.temperature = 2, .top_p = 0.5F, .min_p = 0.2F},
          {.temperature = 1.5F, .top_k = 50, .top_p = 0.7F, .min_p = 0.05F}};
}

void check_filters(int vocab_size, int num_steps) {
  const std::vector<Sampling> all = filters(vocab_size);
  check_sampling("filters", vocab_size, all.size(), [&](Sampler& sampler, Verdict&) {
    Random random(6);
    for (int step = 0; step < num_steps; ++step) {
      std::vector<Draw> draws;
      for (int slot = 0; slot < std::ssize(all); ++slot) {
        Draw& draw = draws.emplace_back(Draw{slot, draw_logits(vocab_size, step + slot, random), all[slot]});
        draw.sampling.seed = random.bits();
        draw.num_top_logprobs = std::array{-1, -1, 0, 1, 5, kMaxTopLogprobs}[random.below(6)];
      }
      sampler.step(draws);
      // A back end may spread a lone row over more of the device.
      sampler.step({draws[random.below(draws.size())]});
    }
  });
}

TEST(Sampling, QuickFilters) { check_filters(kSmallVocabulary, 7); }
TEST(Sampling, FiltersManyTimes) { check_filters(kSmallVocabulary, 70); }
TEST(Sampling, FiltersOnAWholeVocabulary) { check_filters(kQwenVocabulary, is_on_cuda() ? 14 : 2); }

// A few favourites keep the lead, so that their counts decide which of them wins.
void check_penalties(int vocab_size, int num_steps) {
  const std::vector<Sampling> all = {
      {.temperature = 0, .presence_penalty = 1.5F},
      {.temperature = 0, .frequency_penalty = 0.4F},
      {.temperature = 0, .repetition_penalty = 1.3F},
      {.temperature = 0, .presence_penalty = -0.7F, .frequency_penalty = 0.3F, .repetition_penalty = 0.9F},
      {.temperature = 0},
      {.temperature = 0.5F,
       .top_k = 3,
       .presence_penalty = 1,
       .frequency_penalty = 0.5F,
       .repetition_penalty = 1.1F},
      {.temperature = 0.7F, .top_p = 0.8F, .presence_penalty = 1.5F, .seed = 9},
      {.min_p = 0.2F, .repetition_penalty = 1.2F, .seed = 10}};
  check_sampling("penalties", vocab_size, all.size(), [&](Sampler& sampler, Verdict&) {
    constexpr int kNumFavourites = 12;
    Random random(7);
    const auto favourite = [&](int index) { return vocab_size - 1 - index * (vocab_size / kNumFavourites); };
    const auto some_favourites = [&](int count) {
      std::vector<TokenId> tokens(count);
      for (TokenId& token : tokens) token = favourite(random.below(kNumFavourites));
      return tokens;
    };
    for (int step = 0; step < num_steps; ++step) {
      std::vector<Draw> draws;
      for (int slot = 0; slot < std::ssize(all); ++slot) {
        // The second sequence of a slot has output already, as one does after preemption.
        const bool is_second = step >= num_steps / 2;
        if (step % (num_steps / 2) == 0)
          sampler.restart(slot, {some_favourites(6), some_favourites(is_second ? 7 : 0)});
        const float level = step % 3 == 2 ? -6 : 6;
        Draw draw{slot, random.normals(vocab_size, level - 25, 2),
                  all[(slot + (is_second ? 3 : 0)) % all.size()]};
        for (int i = 0; i < kNumFavourites; ++i) draw.logits[favourite(i)] = random.normal(level, 1);
        if (random.below(3) == 0)
          draw.biases = {{favourite(1), 2}, {favourite(2), -100}, {favourite(5), 1.5F}};
        draw.num_top_logprobs = slot % 2 == 0 ? 3 : -1;
        // A scored token is not counted.
        if (slot == 1) draws.push_back({slot, draw.logits, draw.sampling, {}, 0, favourite(0)});
        draws.push_back(draw);
      }
      sampler.step(draws);
    }
  });
}

TEST(Sampling, QuickPenalties) { check_penalties(kSmallVocabulary, 8); }
TEST(Sampling, PenaltiesOverManySteps) { check_penalties(kSmallVocabulary, 60); }
TEST(Sampling, PenaltiesOnAWholeVocabulary) { check_penalties(kQwenVocabulary, 4); }

TEST(Sampling, QuickBias) {
  check_sampling("bias", 5003, 4, [](Sampler& sampler, Verdict&) {
    Random random(8);
    for (int step = 0; step < 4; ++step) {
      std::vector<Draw> draws;
      draws.reserve(4);
      for (int slot = 0; slot < 4; ++slot) {
        draws.push_back(
            {slot, draw_logits(5003, step, random), {.temperature = slot * 0.5F, .top_k = 5 * slot}, {}, 2});
      }
      draws[0].biases = {
          {static_cast<TokenId>(std::ranges::max_element(draws[0].logits) - draws[0].logits.begin()), -100}};
      draws[1].biases = {{0, 100}, {5002, 100}};
      for (int i = 0; i < 1024; ++i) draws[3].biases.push_back({5002 - 4 * i, random.uniform(-20, 20)});
      sampler.step(draws);
    }
  });
}

TEST(Sampling, QuickScoring) {
  for (const int vocab_size : {kSmallVocabulary, 49152}) {
    check_sampling("scoring", vocab_size, 2, [&](Sampler& sampler, Verdict&) {
      Random random(9);
      std::vector<Draw> draws;
      for (int row = 0; row < 14; ++row) {
        const TokenId target = row == 10 ? kSample : row == 1 ? vocab_size - 1 : random.below(vocab_size);
        draws.push_back({row <= 10 ? 0 : 1,
                         draw_logits(vocab_size, row, random),
                         {.temperature = 0.5F, .top_k = 3},
                         {},
                         row % 3 * kMaxTopLogprobs / 2,
                         target});
      }
      sampler.step(draws);
    });
  }
}

TEST(Sampling, QuickNonFiniteLogitsHarmOnlyTheirRow) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const int vocab_size : {kSmallVocabulary, 49152}) {
    check_sampling("non-finite", vocab_size, 6, [&](Sampler& sampler, Verdict&) {
      Random random(10);
      for (const Sampling& sampling : {Sampling{.temperature = 0},
                                       {},
                                       {.top_k = 20, .top_p = 0.9F},
                                       {.top_p = 0.9F, .presence_penalty = 1}}) {
        std::vector<Draw> draws;
        for (int slot = 0; slot < 6; ++slot) {
          sampler.restart(slot, {{1, 2}});
          draws.push_back({slot, draw_logits(vocab_size, 1, random), sampling, {}, slot % 2 == 0 ? -1 : 5});
        }
        draws[0].logits.back() = std::nanf("");
        draws[2].logits[vocab_size / 2] = kInfinity;
        draws[3].logits[0] = -kInfinity;
        std::ranges::fill(draws[4].logits, std::nanf(""));
        sampler.step(draws);
      }
    });
  }
}

// The other tests take the noise as given. This one shows that it makes draws follow the softmax, both along
// a sequence and between neighbouring seeds.
TEST(Sampling, DrawsFollowTheSoftmax) {
  constexpr int kNumSlots = 64;
  constexpr int kNumSteps = 100;
  constexpr int kVocabulary = 100;
  constexpr int kKept = 12;
  constexpr float kTemperature = 0.8F;
  constexpr double kChiSquareLimit = 37.4;  // with 11 degrees of freedom, chance passes it once in 10,000
  std::vector<float> logits(kVocabulary);
  std::vector<double> masses(kKept);
  double total = 0;
  for (int token = 0; token < kVocabulary; ++token) logits[token] = -0.2F * token;
  for (int token = 0; token < kKept; ++token) total += masses[token] = std::exp(logits[token] / kTemperature);

  check_sampling("distribution", kVocabulary, kNumSlots, [&](Sampler& sampler, Verdict& verdict) {
    std::vector<Draw> draws;
    draws.reserve(kNumSlots);
    for (int slot = 0; slot < kNumSlots; ++slot) {
      draws.push_back(
          {slot, logits, {.temperature = kTemperature, .top_k = kKept, .seed = static_cast<uint64_t>(slot)}});
    }
    std::vector<int> counts(kVocabulary);
    for (int step = 0; step < kNumSteps; ++step) {
      for (const TokenResult& result : sampler.step(draws)) ++counts.at(result.token);
    }
    double chi_square = 0;
    for (int token = 0; token < kKept; ++token) {
      const double expected = kNumSlots * kNumSteps * masses[token] / total;
      chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    if (chi_square > kChiSquareLimit) verdict.fail("counts", fmt::format("chi-square is {:.1f}", chi_square));
  });
}

}  // namespace
}  // namespace qwick::checks
