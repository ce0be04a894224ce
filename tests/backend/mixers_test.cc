// Attention and the delta rule, which carry a sequence from step to step. Both follow the same scripts.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "backend/step_rules.h"
#include "tests/backend/mixer_case.h"
#include "tests/backend/models.h"
#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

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
    rows[row][shape.value_offset() + row % shape.head_size] = -0.F;
  }
  return rows;
}

struct AttentionSetting {
  bool has_norms = true;
  float rope_scale = 1;
  KvFormat kv_format = KvFormat::kBf16;
  std::optional<float> key_scale;
  std::optional<float> value_scale;
  bool is_mtp_layer = false;  // only draft steps attend, and not to position 0
};

void check_attention(const AttentionShape& shape, const AttentionSetting& setting,
                     const std::vector<Script>& scripts) {
  ModelConfig config = with_attention(shape);
  config.rope_scale = setting.rope_scale;
  Random random(4);
  const int norm_size = setting.has_norms ? shape.head_size : 0;
  const AttentionTensors tensors{.query_norm = random.normals(norm_size, 1.5F, 0.5F),
                                 .key_norm = random.normals(norm_size, 1.5F, 0.5F),
                                 .key_scale = setting.key_scale,
                                 .value_scale = setting.value_scale};
  const int first_key = setting.is_mtp_layer ? 1 : 0;
  for (const Script& script : scripts) {
    const MixerCase mixer(
        script, AttentionReference(config, tensors, setting.kv_format, first_key, script.has_pictures),
        [&](int count) { return rounded(draw_attention_rows(shape, count, random)); });
    StepLimits limits = mixer.limits();
    limits.kv_format = setting.kv_format;
    const std::string name =
        fmt::format("attend {}/{}x{}{} {}", shape.num_heads, shape.num_kv_heads, shape.head_size,
                    setting.kv_format == KvFormat::kFp8 ? " fp8" : "", script.name);
    on_each_backend(name, config, limits, [&](Rig& rig, Verdict& verdict) {
      Backend& backend = rig.backend();
      const AttentionWeights weights{rig.load_if_any(tensors.query_norm), rig.load_if_any(tensors.key_norm),
                                     setting.key_scale.value_or(1), setting.value_scale.value_or(1),
                                     first_key};
      const auto cache = backend.make_kv_cache(mixer.num_pages());
      backend.poison(*cache);
      const Buffer in = rig.make_buffer(shape.input_width(), Precision::kWorking);
      const Buffer out = rig.make_buffer(shape.output_width(), Precision::kWorking);
      const auto attend = rig.prepare([&] { backend.attend(*in, weights, *cache, *out); });
      const auto cache_keys = rig.prepare([&] { backend.cache_keys(*in, weights, *cache); });
      mixer.play(rig, in, out, [&](const PlayedStep& step) {
        if (setting.is_mtp_layer && !step.is_draft) return cache_keys();
        attend();
        verdict.compare(step.name, rig.read(out, step.input.rows), step.expected);
      });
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
    return rounded(std::move(rows));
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
      const Buffer in = rig.make_buffer(shape.input_width(), Precision::kWorking);
      const Buffer out = rig.make_buffer(shape.output_width(), Precision::kWorking);
      const auto delta_rule = rig.prepare([&] { backend.delta_rule(*in, weights, *cache, *out); });
      mixer.play(rig, in, out, [&](const PlayedStep& step) {
        delta_rule();
        verdict.compare(step.name, rig.read(out, step.input.rows), step.expected);
      });
    });
  }
}

constexpr AttentionSetting kWithNorms;
constexpr AttentionSetting kNoNorms{.has_norms = false};
constexpr AttentionSetting kFp8{.kv_format = KvFormat::kFp8};
// About one key and one value in fifty is past the largest FP8 number.
constexpr AttentionSetting kSaturatedFp8{
    .kv_format = KvFormat::kFp8, .key_scale = 0.009F, .value_scale = 0.007F};
constexpr AttentionSetting kMtpLayer{.is_mtp_layer = true};
constexpr float kYarnScale = 1.138629F;
constexpr bool kAlikeKeys = true;

TEST(Attention, QuickHeadsOf64) {
  check_attention({9, 3, 64, 64}, kNoNorms, {mixed(), long_context(600, 300)});
}
TEST(Attention, QuickHeadsOf128) { check_attention({4, 2, 128, 128}, kWithNorms, {mixed(), broken()}); }
TEST(Attention, QuickHeadsOf256) {
  check_attention({4, 1, 256, 64, true}, kWithNorms, {mixed(), broken(), long_context(600, 300)});
}

TEST(Attention, SmolLm2) { check_attention({9, 3, 64, 64}, kNoNorms, {prompts(), decoding(5, 40, 1)}); }
TEST(Attention, Qwq) { check_attention({40, 8, 128, 128}, kNoNorms, {mixed()}); }
TEST(Attention, OneQueryHeadForEachKeyHead) { check_attention({3, 3, 128, 128}, kNoNorms, {mixed()}); }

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

TEST(Attention, QuickRewinding) {
  check_attention({4, 1, 256, 64, true}, kWithNorms, {rejections(3, 7), taking_back()});
}

TEST(Attention, QuickResuming) {
  check_attention({4, 2, 256, 64, true}, kWithNorms, {snapshots(), copies()});
}

TEST(Attention, RejectionsAroundPageEdges) {
  check_attention({8, 1, 256, 64, true}, kWithNorms, {rejections(19, 8)});
  check_attention({5, 1, 128, 128}, kNoNorms, {rejections(9, 8), copies()});
}

TEST(Attention, QuickMtpLayer) {
  check_attention({4, 1, 256, 64, true}, kMtpLayer, {drafting(300, 3)});
  AttentionSetting all_at_once = kSaturatedFp8;
  all_at_once.rope_scale = kYarnScale;
  all_at_once.is_mtp_layer = true;
  check_attention({4, 2, 256, 64, true}, all_at_once, {drafting(127, 2)});
}

TEST(Attention, MtpLayer) { check_attention({16, 2, 256, 64, true}, kMtpLayer, {drafting(1021, 7)}); }

// Only part of a hybrid's head is rotated, and only that part is scaled.
TEST(Attention, QuickYarn) {
  check_attention({4, 1, 256, 64, true}, {.rope_scale = kYarnScale}, {mixed()});
  check_attention({5, 1, 128, 128}, {.has_norms = false, .rope_scale = kYarnScale}, {mixed()});
}

TEST(Attention, QuickPictures) {
  check_attention({4, 1, 256, 64, true}, kWithNorms,
                  {with_pictures(mixed()), with_pictures(decoding(2, 14, 3))});
  check_attention({4, 2, 256, 64, true}, {.rope_scale = kYarnScale},
                  {with_pictures(rejections(3, 7)), with_pictures(long_context(600, 300))});
  check_attention({4, 1, 256, 64, true}, kMtpLayer, {with_pictures(drafting(130, 3))});
}

TEST(Attention, QuickFp8) {
  check_attention({4, 2, 256, 64, true}, kSaturatedFp8, {mixed(), broken(), copies()});
  check_attention({4, 2, 128, 128}, kFp8, {mixed()});
  check_attention({9, 3, 64, 64}, {.has_norms = false, .kv_format = KvFormat::kFp8}, {mixed()});
}

TEST(Attention, Fp8) {
  check_attention({16, 2, 256, 64, true}, kFp8,
                  {rejections(5, 8), is_on_cuda() ? long_context(8000, 2077) : long_context(1000, 509)});
  // Most values are subnormal.
  check_attention({4, 2, 128, 128}, {.kv_format = KvFormat::kFp8, .key_scale = 3, .value_scale = 100},
                  {prompts()});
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

TEST(DeltaRule, QuickKeyHeadsInTurn) {
  check_delta_rule({2, 6, /*cycles_key_heads=*/true}, !kAlikeKeys,
                   {mixed(), snapshots(), decoding(3, 20, 1)});
}

TEST(DeltaRule, ManySequences) { check_delta_rule({1, 2}, !kAlikeKeys, {decoding(70, 24, 1)}); }

TEST(DeltaRule, AlikeKeys) { check_delta_rule({2, 6}, kAlikeKeys, {prompts(), mixed(), decoding(3, 40, 2)}); }

TEST(DeltaRule, LongContext) {
  check_delta_rule({1, 2}, !kAlikeKeys, {long_context(5000, 1031)});
  check_delta_rule({1, 2}, kAlikeKeys, {long_context(2000, 509)});
}

// A GPU scans so long a step in parts.
TEST(DeltaRule, LongSteps) { check_delta_rule({1, 2}, !kAlikeKeys, {long_context(9000, 4231)}); }

TEST(DeltaRule, QuickRewinding) { check_delta_rule({1, 2}, !kAlikeKeys, {rejections(3, 12), taking_back()}); }

TEST(DeltaRule, QuickResuming) { check_delta_rule({2, 4}, !kAlikeKeys, {snapshots(), copies()}); }

TEST(DeltaRule, RejectionsAroundRingEnds) {
  check_delta_rule({1, 2}, !kAlikeKeys, {rejections(19, 16)});
  check_delta_rule({1, 3}, kAlikeKeys, {rejections(3, 36)});
}

TEST(DeltaRule, Snapshots) {
  check_delta_rule({1, 3}, kAlikeKeys, {snapshots()});
  check_delta_rule({1, 2}, !kAlikeKeys, {many_snapshots(17), many_snapshots(300)});
}

TEST(DeltaRule, RealShapes) {
  check_delta_rule({16, 32}, !kAlikeKeys, {mixed()});
  if (!is_on_cuda()) return;
  check_delta_rule({16, 32}, !kAlikeKeys, {long_context(2000, 1031), decoding(20, 18, 1)});
  check_delta_rule({16, 32}, !kAlikeKeys, {snapshots(), copies(), rejections(5, 8)});
  for (const int num_value_heads : {16, 48, 64})
    check_delta_rule({16, num_value_heads}, !kAlikeKeys, {mixed()});
}

}  // namespace
}  // namespace qwick::checks
