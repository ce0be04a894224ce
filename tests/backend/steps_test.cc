// Whole steps, with no read or write between their operations, so that nothing makes the device wait.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <deque>

#include "tests/backend/models.h"
#include "tests/backend/planner.h"
#include "tests/backend/rig.h"
#include "tests/backend/test_matrix.h"

namespace qwick::checks {
namespace {

// A delta layer with experts, then an attention layer with a dense network: every operation once.
class TwoLayers {
 public:
  TwoLayers(Rig& rig, const ModelConfig& config, WeightFormat format, int num_pages)
      : rig_(rig), backend_(rig.backend()), hidden_(config.hidden_size) {
    const DeltaShape& delta = config.delta;
    const AttentionShape& attention = config.attention;
    const auto [width, num_experts, num_chosen, held] = config.feed_forward;
    const auto feed_forward = [&, width = width](int count) {
      return FeedForwardWeights{matrix({{format, count * width}}, hidden_),
                                matrix({{format, count * width}}, hidden_),
                                matrix({{format, count * hidden_}}, width)};
    };
    vocabulary_ = matrix({{WeightFormat::kBf16, config.vocab_size}}, hidden_);
    norm_ = vector(hidden_, 1, 0.3F);
    delta_ = {matrix({{format, delta.b_offset()}, {WeightFormat::kBf16, 2 * delta.num_value_heads}}, hidden_),
              matrix({{format, hidden_}}, delta.output_width()),
              rig.make_buffer(delta.input_width(), Precision::kWorking),
              rig.make_buffer(delta.output_width(), Precision::kWorking)};
    delta_weights_ = {vector(delta.conv_width() * kConvTaps, 0, 0.5F),
                      vector(delta.num_value_heads, -0.1F, 0.02F), vector(delta.num_value_heads, 0, 1),
                      vector(kDeltaHeadSize, 1, 0.3F)};
    attention_ = {matrix({{format, attention.input_width()}}, hidden_),
                  matrix({{format, hidden_}}, attention.output_width()),
                  rig.make_buffer(attention.input_width(), Precision::kWorking),
                  rig.make_buffer(attention.output_width(), Precision::kWorking)};
    attention_weights_ = {vector(attention.head_size, 1, 0.3F), vector(attention.head_size, 1, 0.3F)};
    router_ = matrix({{WeightFormat::kBf16, num_experts + 1}}, hidden_);
    scores_ = rig.make_buffer(num_experts + 1, Precision::kFull);
    routed_ = feed_forward(num_experts);
    shared_ = feed_forward(1);
    delta_cache_ = backend_.make_delta_cache();
    kv_cache_ = backend_.make_kv_cache(num_pages);
  }

  void poison() {
    backend_.poison(*delta_cache_);
    backend_.poison(*kv_cache_);
  }

  void run() {
    Activations& residual = *rig_.residual();
    backend_.embed(*vocabulary_, residual);
    backend_.norm_project(residual, *norm_, *delta_.input, nullptr, *delta_.projected);
    backend_.delta_rule(*delta_.projected, delta_weights_, *delta_cache_, *delta_.mixed);
    backend_.project_add(*delta_.mixed, *delta_.output, residual);
    backend_.norm_project(residual, *norm_, *router_, nullptr, *scores_);
    backend_.mix_experts(*norm_, *scores_, routed_, shared_, residual);
    backend_.norm_project(residual, *norm_, *attention_.input, nullptr, *attention_.projected);
    backend_.attend(*attention_.projected, attention_weights_, *kv_cache_, *attention_.mixed);
    backend_.project_add(*attention_.mixed, *attention_.output, residual);
    backend_.feed_forward(*norm_, shared_, residual);
    backend_.project_logits(residual, *norm_, *vocabulary_, *rig_.logits());
  }

 private:
  struct Mixer {
    std::unique_ptr<Matrix> input;
    std::unique_ptr<Matrix> output;
    Buffer projected;
    Buffer mixed;
  };

  std::unique_ptr<Matrix> matrix(const std::vector<PartShape>& parts, int columns) {
    return backend_.load_matrix(MatrixStore(random_.bits()).draw(parts, columns));
  }
  std::unique_ptr<Vector> vector(int size, float mean, float deviation) {
    return backend_.load_vector(random_.normals(size, mean, deviation));
  }

  Rig& rig_;
  Backend& backend_;
  int hidden_;
  Random random_{11};
  std::unique_ptr<Matrix> vocabulary_;
  std::unique_ptr<Norm> norm_;
  Mixer delta_;
  DeltaWeights delta_weights_;
  std::unique_ptr<DeltaCache> delta_cache_;
  Mixer attention_;
  AttentionWeights attention_weights_;
  std::unique_ptr<KvCache> kv_cache_;
  std::unique_ptr<Matrix> router_;
  Buffer scores_;
  FeedForwardWeights routed_;
  FeedForwardWeights shared_;
};

void check_recording(WeightFormat format) {
  constexpr int kNumSlots = 70;
  constexpr int kMaxLength = 2 * kPageTokens;
  // With every expert chosen, no near-tie in the router can part the two runs.
  const ModelConfig config = small_hybrid({128, 4, 4});
  std::vector<Step> steps(1);
  for (int slot = 0; slot < kNumSlots; ++slot) steps[0].push_back({slot, 1 + slot % 3, true});
  for (const int batch_size : {1, 2, 3, 8, 9, 16, 17, 33, 64, 70, 1, 7, 3, 9, 17, 1}) {
    Step& step = steps.emplace_back();
    for (int i = 0; i < batch_size; ++i)
      step.push_back({(i + 5 * static_cast<int>(steps.size())) % kNumSlots, 1});
  }
  steps.insert(steps.end(),
               {{{0, 3}}, {{0, 9}}, {{1, 12}, {2, 5}}, {{3, 1}, {4, 70}, {5, 1}}, {{4, 1}, {1, 1}}});

  const std::string name = fmt::format("recording {}", format_name(format));
  on_each_backend(
      name, config, {3 * kNumSlots, kNumSlots, kNumSlots, kMaxLength}, [&](Rig& rig, Verdict& verdict) {
        TwoLayers layers(rig, config, format, 2 * kNumSlots);
        const auto logits_of = [&](const std::function<void()>& operations) {
          layers.poison();
          Planner planner(kNumSlots, 2 * kNumSlots, kMaxLength);
          Random random(12);
          std::vector<Table> logits;
          for (const Step& step : steps) {
            StepPlan plan = planner.plan(step);
            for (TokenId& token : plan.tokens) token = random.below(config.vocab_size);
            for (const StepSequence& sequence : plan.sequences)
              plan.logit_rows.push_back({sequence.first_row + sequence.num_rows - 1});
            rig.backend().begin_step(plan);
            operations();
            logits.push_back(rig.read(rig.logits(), step.size()));
            rig.finish();
          }
          return logits;
        };
        const std::vector<Table> direct = logits_of([&] { layers.run(); });
        const std::vector<Table> recorded = logits_of(rig.backend().record([&] { layers.run(); }));

        // A recording may pad the rows and so sum in another order, after which any later rounding may fall
        // the other way. Logits have a deviation of 1, and some 16 roundings lie before them.
        const bool may_use_fp8 = format == WeightFormat::kFp8Block && is_on_cuda();
        for (size_t i = 0; i < steps.size(); ++i) {
          Estimate expected(direct[i]);
          std::ranges::fill(expected.variance.values,
                            16 * kBf16Rounding + (may_use_fp8 ? 4 * kFp8Rounding : 0));
          verdict.compare(fmt::format("step {} of {} sequences", i, steps[i].size()), recorded[i], expected);
        }
      });
}

TEST(Steps, QuickRecordedEqualsDirect) {
  check_recording(WeightFormat::kBf16);
  check_recording(WeightFormat::kFp8Block);
}

// Row t of the head is the embedding of token t - 1, so the likeliest token is always the next one.
TEST(Steps, QuickLastSampledTokenFeedsTheNextStep) {
  constexpr int kNumSlots = 4;
  constexpr int kNumSteps = 12;
  const ModelConfig config = small_dense();
  MatrixStore store(13);
  const StoredMatrix table = store.draw(WeightFormat::kBf16, config.vocab_size, config.hidden_size);
  const StoredRows& rows = table.parts[0];
  const StoredMatrix shifted{{rows.slice(rows.rows - 1, 1), rows.slice(0, rows.rows - 1)}};

  on_each_backend("steps in flight", config, {16, 8, kNumSlots, kPageTokens},
                  [&](Rig& rig, Verdict& verdict) {
                    Backend& backend = rig.backend();
                    const auto embedding = backend.load_matrix(table);
                    const auto head = backend.load_matrix(shifted);
                    const auto norm = backend.load_vector(std::vector<float>(config.hidden_size, 1));
                    const auto forward = rig.prepare([&] {
                      backend.embed(*embedding, *rig.residual());
                      backend.project_logits(*rig.residual(), *norm, *head, *rig.logits());
                    });

                    std::deque<std::vector<TokenId>> in_flight;
                    const auto collect = [&] {
                      std::vector<TokenId> tokens;
                      for (const TokenResult& result : backend.collect_step()) tokens.push_back(result.token);
                      if (tokens != in_flight.front()) {
                        verdict.fail("tokens", testing::PrintToString(tokens) + " for " +
                                                   testing::PrintToString(in_flight.front()));
                      }
                      in_flight.pop_front();
                    };

                    Planner planner(kNumSlots, kNumSlots, kPageTokens);
                    std::vector<TokenId> last_tokens{100, 200, 300, 400};
                    for (int index = 0; index < kNumSteps; ++index) {
                      // A slot keeps its token while it sits out, while it scores another, and while it wants
                      // no logits.
                      const bool is_first = index == 0;
                      const bool scores = index == 4;
                      const bool wants_logits = index != 7;
                      Step step;
                      for (int slot = kNumSlots - 1; slot >= 0; --slot) {
                        if (is_first || (index + slot) % 3 != 0) step.push_back({slot, 1, is_first});
                      }
                      StepPlan plan = planner.plan(step);
                      std::vector<TokenId>& expected = in_flight.emplace_back();
                      for (int row = 0; row < std::ssize(step); ++row) {
                        TokenId& last = last_tokens[step[row].slot];
                        plan.tokens[row] = is_first ? last : kLastSampled;
                        if (!wants_logits) continue;
                        plan.logit_rows.push_back({.row = row,
                                                   .target = scores ? 7 : kSample,
                                                   .num_top_logprobs = scores ? 0 : -1,
                                                   .sampling = {.temperature = 0}});
                        expected.push_back(scores ? 7 : ++last);
                      }
                      backend.begin_step(plan);
                      forward();
                      backend.end_step(*rig.logits());
                      if (std::ssize(in_flight) == backend.traits().max_steps_in_flight) collect();
                    }
                    while (!in_flight.empty()) collect();
                  });
}

// Rounds of speculation as the engine runs them, with no token known to the host. The true head again leads
// from each token to the next. The draft head skips one after every fifth, and one slot's mask forbids every
// seventh, so that it takes the runner-up, which is two further on.
TEST(Steps, QuickDraftsStayOnTheDevice) {
  constexpr int kNumSlots = 3;
  constexpr int kNumRounds = 8;
  constexpr int kMaskedSlot = 1;
  ModelConfig config = small_dense();
  config.vocab_size = config.hidden_size;
  const int size = config.vocab_size;
  const auto guess_after = [](TokenId token) { return token + (token % 5 == 0 ? 2 : 1); };
  const auto draw_after = [](int slot, TokenId token) {
    return token + (slot == kMaskedSlot && (token + 1) % 7 == 0 ? 3 : 1);
  };
  std::vector<uint16_t> values(3 * size * size);  // the embedding, the head and the draft head
  for (int token = 0; token < size; ++token) {
    values[token * size + token] = float_to_bf16(1);
    values[(size + (token + 1) % size) * size + token] = float_to_bf16(1);
    values[(size + (token + 3) % size) * size + token] = float_to_bf16(0.5F);
    values[(2 * size + guess_after(token) % size) * size + token] = float_to_bf16(1);
  }
  const StoredRows tables{
      .rows = 3 * size, .columns = size, .values = std::as_bytes(std::span(values)).data()};
  std::vector<uint32_t> mask(size / 32, ~0U);
  for (int token = 0; token < size; token += 7) mask[token / 32] &= ~(1U << token % 32);

  const StepLimits limits{.max_rows = kNumSlots * kMaxShortRows,
                          .max_logit_rows = kNumSlots * kMaxShortRows,
                          .num_slots = kNumSlots,
                          .max_length = 2 * kPageTokens,
                          .has_mtp_layer = true};
  on_each_backend("rounds in flight", config, limits, [&](Rig& rig, Verdict& verdict) {
    Backend& backend = rig.backend();
    const auto embedding = backend.load_matrix({{tables.slice(0, size)}});
    const auto head = backend.load_matrix({{tables.slice(size, size)}});
    const auto draft_head = backend.load_matrix({{tables.slice(2 * size, size)}});
    const auto norm = backend.load_vector(std::vector<float>(size, 1));
    const auto forward_with = [&](const Matrix* matrix) {
      return rig.prepare([&, matrix] {
        backend.embed(*embedding, *rig.residual());
        backend.project_logits(*rig.residual(), *norm, *matrix, *rig.logits());
      });
    };
    const auto forward = forward_with(head.get());
    const auto draft = forward_with(draft_head.get());

    constexpr TokenId kRejected = -1;
    std::deque<std::vector<TokenId>> in_flight;
    const auto collect_all_but = [&](int count) {
      for (; std::ssize(in_flight) > count; in_flight.pop_front()) {
        std::vector<TokenId> tokens;
        for (const TokenResult& result : backend.collect_step()) {
          tokens.push_back(result.stays != 0 ? result.token : kRejected);
        }
        if (tokens == in_flight.front()) continue;
        verdict.fail("tokens",
                     testing::PrintToString(tokens) + " for " + testing::PrintToString(in_flight.front()));
      }
    };

    Planner planner(kNumSlots, 2 * kNumSlots, limits.max_length);
    const auto greedy_plan = [&](const Step& step) {
      StepPlan plan = planner.plan(step);
      for (int row = 0; row < std::ssize(plan.tokens); ++row) {
        plan.logit_rows.push_back({.row = row, .sampling = {.temperature = 0}});
      }
      return plan;
    };
    std::vector<TokenId> last_tokens{1, 102, 203};
    for (int round = 0; round < kNumRounds; ++round) {
      const int num_drafts = round == 0 ? 0 : kMaxDrafts - round / 2 * 3 % kMaxDrafts;
      std::vector<std::vector<TokenId>> fed{last_tokens};  // [row of a sequence, slot]
      for (int depth = 0; depth < num_drafts; ++depth) {
        Step step;
        for (int slot = 0; slot < kNumSlots; ++slot) {
          step.push_back({.slot = slot, .num_rows = 1, .draft_depth = depth});
        }
        StepPlan plan = greedy_plan(step);
        std::ranges::fill(plan.tokens, depth == 0 ? kLastSampled : drafted_token(depth - 1));
        backend.begin_step(plan);
        draft();
        backend.end_step(*rig.logits());
        std::ranges::transform(fed[depth], std::back_inserter(in_flight.emplace_back()), guess_after);
        fed.push_back(in_flight.back());
      }

      Step step;
      std::vector<TokenId> tokens;
      std::vector<TokenId> expected;
      TokenMasks masks;
      for (int slot = 0; slot < kNumSlots; ++slot) {
        Turn& turn = step.emplace_back(
            Turn{.slot = slot, .num_rows = num_drafts + 1, .starts = round == 0, .num_drafts = num_drafts});
        for (int row = 0; row <= num_drafts; ++row) {
          if (slot == kMaskedSlot) {
            masks.logit_rows.push_back(tokens.size());
            masks.words.insert(masks.words.end(), mask.begin(), mask.end());
          }
          tokens.push_back(round == 0 ? last_tokens[slot] : row == 0 ? kLastSampled : drafted_token(row - 1));
          if (turn.num_rejected > 0 || fed[row][slot] != last_tokens[slot]) {
            ++turn.num_rejected;
            expected.push_back(kRejected);
          } else {
            expected.push_back(last_tokens[slot] = draw_after(slot, last_tokens[slot]));
          }
        }
      }
      StepPlan plan = greedy_plan(step);
      plan.tokens = tokens;
      backend.begin_step(plan);
      forward();
      // Masks would need the drafts, so every other round waits for them here.
      if (round % 2 == 0) collect_all_but(0);
      backend.end_step(*rig.logits(), masks);
      in_flight.push_back(expected);
      collect_all_but(backend.traits().max_steps_in_flight > 1 ? num_drafts + 1 : 0);
    }
    collect_all_but(0);
  });
}

}  // namespace
}  // namespace qwick::checks
