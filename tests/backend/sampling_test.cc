#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "tests/backend/sampler.h"

namespace qwick::checks {
namespace {

constexpr int kSmallVocabulary = 1003;
constexpr int kQwenVocabulary = 248320;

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

// By `kind`: one token, the last one, a few, half of them, and all but the likeliest.
std::vector<bool> draw_mask(const std::vector<float>& logits, int kind, Random& random) {
  const auto size = static_cast<int>(logits.size());
  kind %= 5;
  std::vector<bool> mask(size);
  const float largest = std::ranges::max(logits);
  for (int token = 0; token < size; ++token) {
    mask[token] = kind == 2   ? random.below(size) < 9
                  : kind == 3 ? random.below(2) == 0
                              : kind == 4 && logits[token] < largest - 1;
  }
  mask[kind == 1 ? size - 1 : random.below(size)] = true;
  return mask;
}

// Filters apply to what the mask leaves, however little of the mass that is.
void check_masks(int vocab_size, int num_steps) {
  const std::vector<Sampling> all = filters(vocab_size);
  check_sampling("masks", vocab_size, all.size(), [&](Sampler& sampler, Verdict&) {
    Random random(14);
    for (int step = 0; step < num_steps; ++step) {
      std::vector<Draw> draws;
      for (int slot = 0; slot < std::ssize(all); ++slot) {
        Draw& draw =
            draws.emplace_back(Draw{slot, draw_logits(vocab_size, random.below(7), random), all[slot]});
        draw.sampling.seed = random.bits();
        draw.num_top_logprobs = std::array{-1, 0, 5}[random.below(3)];
        if (random.below(5) > 0) draw.mask = draw_mask(draw.logits, step + slot, random);
        if (random.below(3) == 0) draw.biases = {{random.below(vocab_size), 100}};
      }
      sampler.step(draws);
      Draw& alone = draws[random.below(draws.size())];
      sampler.step({alone});
      alone.mask.clear();
      sampler.step({alone});
    }
  });
}

TEST(Sampling, QuickMasks) { check_masks(kSmallVocabulary, 5); }
TEST(Sampling, MasksManyTimes) { check_masks(kSmallVocabulary, 40); }
TEST(Sampling, MasksOnAWholeVocabulary) { check_masks(kQwenVocabulary, is_on_cuda() ? 5 : 1); }

// Rows in which so few favourites lead that one round's drafts often repeat a token.
class Speculation {
 public:
  static constexpr int kNumSlots = 6;

  explicit Speculation(int vocab_size) : vocab_size_(vocab_size) {}

  Draw draw(int slot, Guess guess) {
    constexpr std::array<Sampling, kNumSlots> kSamplings{
        {{.temperature = 0, .presence_penalty = 1.5F},
         {.temperature = 0, .frequency_penalty = 0.9F},
         {.temperature = 0, .frequency_penalty = 0.3F, .repetition_penalty = 1.3F},
         {.temperature = 0},
         {.seed = 3},
         {.temperature = 0.7F, .top_k = 4, .top_p = 0.9F, .frequency_penalty = 0.8F, .seed = 4}}};
    Draw draw{slot, random_.normals(vocab_size_, -60, 2), kSamplings[slot]};
    for (int i = 0; i < kNumFavourites; ++i) draw.logits[favourite(i)] = random_.normal(6, 1);
    if (random_.below(4) == 0) draw.biases = {{favourite(1), 1}};
    if (random_.below(4) == 0) {
      draw.mask.assign(vocab_size_, true);
      draw.mask[favourite(random_.below(kNumFavourites))] = false;
    }
    draw.num_top_logprobs = slot % 2 == 0 ? 2 : -1;
    draw.guess = guess;
    return draw;
  }

  void restart_all(Sampler& sampler) const {
    for (int slot = 0; slot < kNumSlots; ++slot) sampler.restart(slot, {{favourite(slot % kNumFavourites)}});
  }

 private:
  static constexpr int kNumFavourites = 5;

  TokenId favourite(int index) const { return vocab_size_ - 1 - index * (vocab_size_ / kNumFavourites); }

  int vocab_size_;
  Random random_{15};
};

// Right guesses after a wrong one must go too.
void check_drafts(int vocab_size, int num_steps) {
  const auto run = [&](Sampler& sampler, Verdict&) {
    Speculation speculation(vocab_size);
    for (int step = 0; step < num_steps; ++step) {
      if (step % 4 == 0) speculation.restart_all(sampler);
      std::vector<Draw> draws;
      for (int slot = 0; slot < Speculation::kNumSlots; ++slot) {
        const int num_drafts = kMaxDrafts - (step / 2 + slot) % kMaxShortRows;
        const int wrong = (step + 3 * slot) % (num_drafts + 1);
        draws.push_back(speculation.draw(slot, Guess::kNone));
        for (int i = 0; i < num_drafts; ++i) {
          draws.push_back(speculation.draw(slot, i == wrong ? Guess::kWrong : Guess::kRight));
        }
      }
      sampler.step(draws);
    }
  };
  check_sampling("drafts", vocab_size, Speculation::kNumSlots, run, kMaxShortRows);
}

TEST(Sampling, QuickDrafts) { check_drafts(kSmallVocabulary, 8); }
TEST(Sampling, DraftsManyTimes) { check_drafts(kSmallVocabulary, 64); }
TEST(Sampling, DraftsOnAWholeVocabulary) { check_drafts(kQwenVocabulary, is_on_cuda() ? 4 : 2); }

// A draft step draws with the noise and the penalties of the row that will check it. So where that row gets
// the same logits, the draft must stay.
TEST(Sampling, QuickDraftSteps) {
  const auto run = [&](Sampler& sampler, Verdict&) {
    Speculation speculation(kSmallVocabulary);
    for (int round = 0; round < 12; ++round) {
      const auto num_drafts = [&](int slot) { return 1 + (round + slot) % kMaxDrafts; };
      std::vector<std::vector<Draw>> rows(Speculation::kNumSlots);
      std::vector<Draw> draws;
      for (int slot = 0; slot < Speculation::kNumSlots; ++slot) {
        draws.push_back(speculation.draw(slot, Guess::kNone));
        for (int i = 0; i <= num_drafts(slot); ++i)
          rows[slot].push_back(speculation.draw(slot, Guess::kNone));
      }
      if (round % 3 == 0) {
        speculation.restart_all(sampler);
        sampler.step(draws);
      }
      for (int depth = 0; depth < kMaxDrafts; ++depth) {
        draws.clear();
        for (const std::vector<Draw>& own : rows) {
          if (depth + 1 < std::ssize(own)) draws.push_back(own[depth]);
        }
        if (!draws.empty()) sampler.step(draws, depth);
      }
      draws.clear();
      for (int slot = 0; slot < Speculation::kNumSlots; ++slot) {
        rows[slot][(round / 2) % rows[slot].size()] = speculation.draw(slot, Guess::kNone);
        for (Draw& draw : std::span(rows[slot]).subspan(1)) draw.guess = Guess::kDrafted;
        draws.insert(draws.end(), rows[slot].begin(), rows[slot].end());
      }
      sampler.step(draws);
    }
  };
  check_sampling("draft steps", kSmallVocabulary, Speculation::kNumSlots, run, kMaxShortRows);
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
