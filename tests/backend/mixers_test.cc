// Attention and the delta rule, which carry a sequence from step to step. Both follow the same scripts.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/step_rules.h"
#include "tests/backend/models.h"
#include "tests/backend/planner.h"
#include "tests/backend/reference.h"
#include "tests/backend/rig.h"

namespace qwick::checks {
namespace {

struct Script {
  std::string name;
  std::vector<Step> steps;
  int broken_slot = -1;  // its first sequence is all NaN
};

constexpr bool kStarts = true;

// One sequence: prompts that end on each side of a chunk and a page, each followed by a decoded token.
Script prompts() {
  Script script{"prompts"};
  for (const int count : {1, 2, 7, 8, 9, 16, 17, 33, 63, 64, 65, 129, 300}) {
    script.steps.push_back({{count % 2, count, kStarts}});
    script.steps.push_back({{count % 2, 1}});
  }
  return script;
}

// Every kind of turn after every other: long chunks over a ring that holds tokens, short rows that wrap it,
// chunks shorter than the convolution, and a slot that starts again.
Script mixed() {
  return {"mixed",
          {{{2, 70, kStarts}, {0, 1, kStarts}, {1, 9, kStarts}},
           {{0, 2}, {1, 8}, {2, 1}, {3, 33, kStarts}},
           {{1, 8}, {0, 1}, {3, 1}},
           {{1, 7}, {2, 3}, {0, 17}, {3, 8}},
           {{3, 8}, {2, 65}, {1, 5}, {0, 1}},
           {{3, 10}, {1, 130}, {2, 2, kStarts}, {0, 8}},
           {{0, 12, kStarts}, {1, 1}, {2, 1}, {3, 1}},
           {{0, 1}, {1, 1}, {2, 1}, {3, 1}}}};
}

// A sequence that has gone NaN harms neither its neighbours nor those that get its slot and pages.
Script broken() {
  return {"broken",
          {{{0, 20, kStarts}, {1, 150, kStarts}, {2, 11, kStarts}},
           {{0, 3}, {1, 5}, {2, 1}},
           {{0, 1}, {1, 1}, {2, 1}},
           {{1, 2, kStarts}, {0, 50}, {2, 130}},
           {{0, 1}, {1, 30}, {2, 1}}},
          1};
}

// Enough short turns to go round both rings several times.
Script decoding(int num_slots, int num_steps, int max_turn_rows) {
  Script script{fmt::format("decoding {}x{}", num_slots, max_turn_rows), {{}}};
  Random random(num_slots);
  for (int slot = 0; slot < num_slots; ++slot)
    script.steps[0].push_back({slot, 1 + random.below(70), kStarts});
  for (int i = 0; i < num_steps; ++i) {
    Step& step = script.steps.emplace_back();
    for (int slot = num_slots - 1; slot >= 0; --slot) {
      // Slots sit out now and then, so that the size of the batch varies.
      if (slot == 0 || random.below(8) >= i % 4) step.push_back({slot, 1 + random.below(max_turn_rows)});
    }
  }
  return script;
}

// The same few rows before and after the context grows, so that one recording serves both.
Script long_context(int length, int chunk_rows) {
  Script script{fmt::format("context {}", length), {{{1, 1, kStarts}}, {{1, 1}, {0, 1, kStarts}}}};
  for (int done = 0; done < length; done += chunk_rows) script.steps.push_back({{1, chunk_rows}});
  script.steps.insert(script.steps.end(),
                      {{{1, 1}}, {{0, 1}, {1, 1}}, {{1, 8}}, {{1, 19}, {0, 40}}, {{0, 9}, {1, 3}}, {{1, 1}}});
  return script;
}

// Such as "step 3 [0:1@70 2:9@0]": slot, rows and first position.
std::string describe(int index, const Step& step, const Planner& planner) {
  constexpr size_t kMaxShown = 4;
  std::string turns;
  for (const Turn& turn : std::span(step).first(std::min(step.size(), kMaxShown))) {
    turns += fmt::format(" {}:{}@{}", turn.slot, turn.num_rows, planner.length(turn.slot) - turn.num_rows);
  }
  if (step.size() > kMaxShown) turns += fmt::format(" +{}", step.size() - kMaxShown);
  return fmt::format("step {} [{}]", index, turns.substr(1));
}

// A script with its inputs drawn and its outputs known.
class MixerCase {
 public:
  // Each sequence gets a copy of `fresh`. `draw` makes that many projected rows.
  template <typename Reference>
  MixerCase(const Script& script, const Reference& fresh, const std::function<Table(int)>& draw)
      : script_(script) {
    std::map<int, Reference> references;
    std::map<int, int> lengths;
    int broken_slot = script.broken_slot;
    for (const Step& step : script.steps) {
      Table& inputs = inputs_.emplace_back();
      Estimate& outputs = outputs_.emplace_back();
      for (const Turn& turn : step) {
        if (turn.starts) {
          if (references.erase(turn.slot) > 0 && turn.slot == broken_slot) broken_slot = -1;
          references.emplace(turn.slot, fresh);
          lengths[turn.slot] = 0;
        }
        Table projected = rounded(draw(turn.num_rows));
        if (turn.slot == broken_slot) std::ranges::fill(projected.values, std::nanf(""));
        inputs.append(projected);
        outputs.append(references.at(turn.slot).step(projected));
        limits_.max_length = std::max(limits_.max_length, lengths[turn.slot] += turn.num_rows);
        limits_.num_slots = std::max(limits_.num_slots, turn.slot + 1);
      }
      limits_.max_rows = std::max(limits_.max_rows, inputs.rows);
    }
    limits_.max_logit_rows = limits_.num_slots;
  }

  const StepLimits& limits() const { return limits_; }
  int num_pages() const { return limits_.num_slots * ceil_div(limits_.max_length, kPageTokens); }

  void run(Rig& rig, Verdict& verdict, const std::function<void(Activations&, Activations&)>& mix) const {
    const Buffer in = rig.make_buffer(inputs_[0].columns, Precision::kWorking);
    const Buffer out = rig.make_buffer(outputs_[0].exact.columns, Precision::kWorking);
    const auto prepared = rig.prepare([&] { mix(*in, *out); });
    Planner planner(limits_.num_slots, num_pages(), limits_.max_length);
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      rig.begin(planner.plan(script_.steps[i]));
      rig.write(inputs_[i], in);
      rig.poison(inputs_[i].rows, out);
      prepared();
      verdict.compare(describe(i, script_.steps[i], planner), rig.read(out, inputs_[i].rows), outputs_[i]);
      rig.finish();
    }
  }

 private:
  const Script& script_;
  StepLimits limits_;
  std::vector<Table> inputs_;
  std::vector<Estimate> outputs_;
};

// Scores have a deviation above 2, as in trained models, so that a few keys anywhere in the context matter.
// The first head leans towards its own row's key, which a long context would otherwise drown. The last one is
// sharp where no norm tames it.
Table draw_attention_rows(const AttentionShape& shape, int count, Random& random) {
  Table rows = random.table(count, shape.input_width(), 1.5F);
  for (int row = 0; row < count; ++row) {
    float* last_query = rows[row] + (shape.num_heads - 1) * shape.query_stride();
    for (int i = 0; i < shape.head_size; ++i) {
      rows[row][i] += 4 / std::sqrt(static_cast<float>(shape.head_size)) * rows[row][shape.key_offset() + i];
      last_query[i] *= 3;
    }
  }
  return rows;
}

void check_attention(const AttentionShape& shape, bool has_norms, const std::vector<Script>& scripts) {
  const ModelConfig config = with_attention(shape);
  Random random(4);
  const int norm_size = has_norms ? shape.head_size : 0;
  const AttentionTensors tensors{.query_norm = random.normals(norm_size, 1.5F, 0.5F),
                                 .key_norm = random.normals(norm_size, 1.5F, 0.5F)};
  for (const Script& script : scripts) {
    const MixerCase mixer(script, AttentionReference(config, tensors),
                          [&](int count) { return draw_attention_rows(shape, count, random); });
    const std::string name =
        fmt::format("attend {}/{}x{} {}", shape.num_heads, shape.num_kv_heads, shape.head_size, script.name);
    on_each_backend(name, config, mixer.limits(), [&](Rig& rig, Verdict& verdict) {
      Backend& backend = rig.backend();
      const AttentionWeights weights{rig.load_if_any(tensors.query_norm), rig.load_if_any(tensors.key_norm)};
      const auto cache = backend.make_kv_cache(mixer.num_pages());
      backend.poison(*cache);
      mixer.run(rig, verdict,
                [&](Activations& in, Activations& out) { backend.attend(in, weights, *cache, out); });
    });
  }
}

// From heads that remember everything to one that forgets at once, where a chunk's decay underflows.
DeltaTensors draw_delta_weights(const DeltaShape& shape, Random& random) {
  constexpr float kLogDecays[] = {-1e-4F, -0.02F, -8, -0.7F, -2e-3F, -0.15F, -40};
  DeltaTensors tensors{.conv = random.normals(shape.conv_width() * kConvTaps, 0, 0.5F),
                       .dt_bias = random.normals(shape.num_value_heads, 0, 1),
                       .norm = random.normals(kDeltaHeadSize, 1, 0.3F)};
  for (int head = 0; head < shape.num_value_heads; ++head) {
    const float log_decay = kLogDecays[head % std::size(kLogDecays)];
    tensors.decay_rate.push_back(log_decay / std::log1p(std::exp(tensors.dt_bias[head])));
  }
  return tensors;
}

void check_delta_rule(const DeltaShape& shape, bool has_alike_keys, const std::vector<Script>& scripts) {
  const ModelConfig config = with_delta(shape);
  Random random(5);
  const DeltaTensors tensors = draw_delta_weights(shape, random);
  // A part that all queries and keys share brings their cosines to about 0.9, as repeated text does.
  const std::vector<float> common = random.normals(shape.value_offset(), 0, has_alike_keys ? 3 : 0);
  const auto draw = [&](int count) {
    Table rows = random.table(count, shape.input_width());
    for (int row = 0; row < count; ++row) {
      for (int i = 0; i < shape.value_offset(); ++i) rows[row][i] += common[i];
      for (int i = shape.b_offset(); i < shape.a_offset(); ++i) rows[row][i] *= 2;
      // Softplus must not overflow.
      if (random.below(200) == 0) rows[row][shape.input_width() - 1] = 100;
    }
    return rows;
  };
  for (const Script& script : scripts) {
    const MixerCase mixer(script, DeltaReference(config, tensors), draw);
    const std::string name = fmt::format("delta_rule {}/{} {}{}", shape.num_key_heads, shape.num_value_heads,
                                         script.name, has_alike_keys ? ", alike keys" : "");
    on_each_backend(name, config, mixer.limits(), [&](Rig& rig, Verdict& verdict) {
      Backend& backend = rig.backend();
      const DeltaWeights weights{backend.load_vector(tensors.conv), backend.load_vector(tensors.decay_rate),
                                 backend.load_vector(tensors.dt_bias), backend.load_vector(tensors.norm)};
      const auto cache = backend.make_delta_cache();
      backend.poison(*cache);
      mixer.run(rig, verdict,
                [&](Activations& in, Activations& out) { backend.delta_rule(in, weights, *cache, out); });
    });
  }
}

constexpr bool kWithNorms = true;
constexpr bool kAlikeKeys = true;

TEST(Attention, QuickHeadsOf64) {
  check_attention({9, 3, 64, 64}, !kWithNorms, {mixed(), long_context(600, 300)});
}
TEST(Attention, QuickHeadsOf128) { check_attention({4, 2, 128, 128}, kWithNorms, {mixed(), broken()}); }
TEST(Attention, QuickHeadsOf256) {
  check_attention({4, 1, 256, 64, true}, kWithNorms, {mixed(), broken(), long_context(600, 300)});
}

TEST(Attention, SmolLm2) { check_attention({9, 3, 64, 64}, !kWithNorms, {prompts(), decoding(5, 40, 1)}); }
TEST(Attention, Qwq) { check_attention({40, 8, 128, 128}, !kWithNorms, {mixed()}); }
TEST(Attention, OneQueryHeadForEachKeyHead) { check_attention({3, 3, 128, 128}, !kWithNorms, {mixed()}); }

TEST(Attention, Qwen35) {
  check_attention({16, 2, 256, 64, true}, kWithNorms, {prompts(), mixed(), decoding(3, 20, kMaxShortRows)});
  check_attention({24, 4, 256, 64, true}, kWithNorms, {mixed()});
  check_attention({32, 2, 256, 64, true}, kWithNorms, {mixed()});
}

TEST(Attention, ManySequences) { check_attention({4, 2, 256, 64, true}, kWithNorms, {decoding(70, 6, 1)}); }

TEST(Attention, LongContext) {
  check_attention({16, 2, 256, 64, true}, kWithNorms,
                  {is_on_cuda() ? long_context(8000, 2077) : long_context(2000, 509)});
  check_attention({2, 1, 128, 128}, kWithNorms, {long_context(is_on_cuda() ? 70000 : 9000, 1531)});
}

TEST(DeltaRule, QuickMixed) {
  check_delta_rule({2, 4}, !kAlikeKeys, {mixed(), broken(), decoding(3, 20, 1)});
}

TEST(DeltaRule, Prompts) { check_delta_rule({2, 8}, !kAlikeKeys, {prompts()}); }

TEST(DeltaRule, Ratios) {
  for (const int ratio : {1, 2, 3, 4, 8}) check_delta_rule({3, 3 * ratio}, !kAlikeKeys, {mixed()});
}

TEST(DeltaRule, RingWrapsAndFolds) {
  check_delta_rule({2, 6}, !kAlikeKeys, {decoding(3, 70, 1), decoding(6, 30, kMaxShortRows)});
}

TEST(DeltaRule, ManySequences) { check_delta_rule({1, 2}, !kAlikeKeys, {decoding(70, 24, 1)}); }

TEST(DeltaRule, AlikeKeys) { check_delta_rule({2, 6}, kAlikeKeys, {prompts(), mixed(), decoding(3, 40, 2)}); }

TEST(DeltaRule, LongContext) {
  check_delta_rule({1, 2}, !kAlikeKeys, {long_context(5000, 1031)});
  check_delta_rule({1, 2}, kAlikeKeys, {long_context(2000, 509)});
}

TEST(DeltaRule, RealShapes) {
  check_delta_rule({16, 32}, !kAlikeKeys, {mixed()});
  if (!is_on_cuda()) return;
  check_delta_rule({16, 32}, !kAlikeKeys, {long_context(2000, 1031), decoding(20, 18, 1)});
  for (const int num_value_heads : {16, 48, 64})
    check_delta_rule({16, num_value_heads}, !kAlikeKeys, {mixed()});
}

}  // namespace
}  // namespace qwick::checks
