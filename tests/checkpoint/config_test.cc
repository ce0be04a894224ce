#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "checkpoint/config_file.h"
#include "tests/checkpoint/model_folder.h"

namespace qwick {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct Published {
  std::vector<const char*> folders;
  const char* model_type;
  int hidden_size, num_layers, num_heads, num_kv_heads, num_key_heads, num_value_heads;
  int width, num_experts, num_chosen;
  bool ties_head;
  double rope_base;
};

const std::vector<Published> kPublished = {
    {{"Qwen3.5-0.8B"}, "qwen3_5", 1024, 24, 8, 2, 16, 16, 3584, 0, 0, true, 1e7},
    {{"Qwen3.5-2B"}, "qwen3_5", 2048, 24, 8, 2, 16, 16, 6144, 0, 0, true, 1e7},
    {{"Qwen3.5-4B"}, "qwen3_5", 2560, 32, 16, 4, 16, 32, 9216, 0, 0, true, 1e7},
    {{"Qwen3.5-9B"}, "qwen3_5", 4096, 32, 16, 4, 16, 32, 12288, 0, 0, false, 1e7},
    {{"Qwen3.5-27B", "Qwen3.5-27B-FP8"}, "qwen3_5", 5120, 64, 24, 4, 16, 48, 17408, 0, 0, false, 1e7},
    {{"Qwen3.6-27B", "Qwen3.8-27B"}, "qwen3_5", 5120, 64, 24, 4, 16, 48, 17408, 0, 0, false, 1e7},
    {{"Qwen3.5-35B-A3B"}, "qwen3_5_moe", 2048, 40, 16, 2, 16, 32, 512, 256, 8, false, 1e7},
    {{"Qwen3.5-35B-A3B-FP8"}, "qwen3_5_moe", 2048, 40, 16, 2, 16, 32, 512, 256, 8, false, 1e7},
    {{"Qwen3.6-35B-A3B"}, "qwen3_5_moe", 2048, 40, 16, 2, 16, 32, 512, 256, 8, false, 1e7},
    {{"Qwen3.5-122B-A10B"}, "qwen3_5_moe", 3072, 48, 32, 2, 16, 64, 1024, 256, 8, false, 1e7},
    {{"Qwen3.5-122B-A10B-FP8"}, "qwen3_5_moe", 3072, 48, 32, 2, 16, 64, 1024, 256, 8, false, 1e7},
    {{"Qwen3.5-397B-A17B"}, "qwen3_5_moe", 4096, 60, 32, 2, 16, 64, 1024, 512, 10, false, 1e7},
    {{"Qwen3.8-2.4T-A95B"}, "qwen3_5_moe_text", 8192, 92, 64, 4, 16, 128, 2048, 512, 10, false, 1e7},
    {{"Qwen3-Next-80B-A3B-Instruct"}, "qwen3_next", 2048, 48, 16, 2, 16, 32, 512, 512, 10, false, 1e7},
    {{"Qwen3-Coder-Next"}, "qwen3_next", 2048, 48, 16, 2, 16, 32, 512, 512, 10, false, 5e6},
    {{"QwQ-32B"}, "qwen2", 5120, 64, 40, 8, 0, 0, 27648, 0, 0, false, 1e6},
    {{"Qwen3-0.6B"}, "qwen3", 1024, 28, 16, 8, 0, 0, 3072, 0, 0, true, 1e6},
};

void expect_shape(const ConfigFile& file, const Published& row) {
  const ModelConfig& model = file.model;
  const bool is_hybrid = row.num_key_heads > 0;
  EXPECT_EQ(model.model_type, row.model_type);
  EXPECT_THAT((std::vector{model.hidden_size, model.attention.num_heads, model.attention.num_kv_heads,
                           model.delta.num_key_heads, model.delta.num_value_heads, model.feed_forward.width,
                           model.feed_forward.num_experts, model.feed_forward.num_chosen}),
              ElementsAre(row.hidden_size, row.num_heads, row.num_kv_heads, row.num_key_heads,
                          row.num_value_heads, row.width, row.num_experts, row.num_chosen));
  EXPECT_EQ(file.layout.ties_head, row.ties_head);
  EXPECT_EQ(model.attention.has_gate, is_hybrid);
  EXPECT_EQ(model.attention.head_size, is_hybrid ? 256 : 128);
  EXPECT_EQ(model.attention.rotary_size, is_hybrid ? 64 : 128);
  EXPECT_EQ(model.max_positions, is_hybrid ? 262144 : 40960);
  EXPECT_EQ(model.norm_epsilon, model.model_type == "qwen2" ? 1e-5F : 1e-6F);
  ASSERT_EQ(model.layers.size(), row.num_layers);
  for (int i = 0; i < row.num_layers; ++i) {
    EXPECT_EQ(model.layers[i] == MixerKind::kDelta, is_hybrid && i % 4 != 3) << "layer " << i;
  }
  ASSERT_EQ(model.rope_frequencies.size(), model.attention.rotary_size / 2);
  EXPECT_FLOAT_EQ(model.rope_frequencies[model.attention.rotary_size / 4], 1 / std::sqrt(row.rope_base));
}

std::string published_config(const char* model) {
  return read_file(kPublishedModels / model / "config.json");
}

TEST(Config, OfEveryPublishedModelHasItsKnownShape) {
  std::vector<std::string> checked;
  for (const Published& row : kPublished) {
    for (const char* folder : row.folders) {
      SCOPED_TRACE(folder);
      expect_shape(read_config(kPublishedModels / folder), row);
      checked.emplace_back(folder);
    }
  }
  for (const auto& entry : std::filesystem::directory_iterator(kPublishedModels)) {
    if (exists(entry.path() / "config.json")) {
      EXPECT_THAT(checked, testing::Contains(entry.path().filename().string()));
    }
  }
}

TEST(Config, GathersEndTokensFromBothFiles) {
  EXPECT_THAT(read_config(kPublishedModels / "Qwen3.5-0.8B").model.end_tokens, ElementsAre(248044));
  EXPECT_THAT(read_config(kPublishedModels / "Qwen3.5-27B").model.end_tokens, ElementsAre(248044, 248046));
  const ModelFolder folder;
  folder.write_config(published_config("QwQ-32B"), R"({"eos_token_id": [-1, 7, 152064, 4294967297]})");
  EXPECT_THAT(read_config(folder.path()).model.end_tokens, ElementsAre(7));
}

TEST(Config, IsTheSameWithAByteOrderMarkAndWindowsLineEnds) {
  std::string saved = "\xef\xbb\xbf";
  for (const char letter : published_config("Qwen3.5-0.8B"))
    saved += letter == '\n' ? "\r\n" : std::string{letter};
  const ModelFolder folder;
  folder.write("config.json", saved);
  expect_shape(read_config(folder.path()), kPublished[0]);
}

TEST(Config, AcceptsASlidingWindowThatNoLayerUses) {
  const ModelFolder folder;
  folder.write_config(published_config("QwQ-32B"), R"({"use_sliding_window": true})");
  EXPECT_EQ(folder.error(LoadFormat::kDummy), "");
}

ModelConfig overridden(const char* model, const ConfigOverrides& overrides) {
  return read_config(kPublishedModels / model, overrides).model;
}

TEST(Yarn, ByItsFactorStartsFromTheTrainedWindow) {
  const ModelConfig hybrid = overridden("Qwen3.5-27B", {.yarn_factor = 4});
  EXPECT_EQ(hybrid.max_positions, 4 * 262144);
  EXPECT_FLOAT_EQ(hybrid.rope_scale, 1.1386294F);
  EXPECT_FLOAT_EQ(hybrid.rope_frequencies[18], 7.217387e-5F);
  EXPECT_FLOAT_EQ(hybrid.rope_frequencies[31], 4.137043e-8F);

  const ModelConfig plain = overridden("QwQ-32B", {});
  const ModelConfig stretched = overridden("QwQ-32B", {.yarn_factor = 4});
  EXPECT_EQ(plain.rope_scale, 1);
  EXPECT_EQ(stretched.max_positions, 131072);
  EXPECT_EQ(stretched.rope_frequencies[23], plain.rope_frequencies[23]);
  EXPECT_LT(stretched.rope_frequencies[24], plain.rope_frequencies[24]);
  EXPECT_GT(stretched.rope_frequencies[39], plain.rope_frequencies[39] / 4);
  EXPECT_EQ(stretched.rope_frequencies[40], plain.rope_frequencies[40] / 4);
}

TEST(Overrides, GiveTheSameYarnInEverySpelling) {
  for (const char* model : {"Qwen3.5-27B", "Qwen3-Coder-Next", "Qwen3.8-2.4T-A95B"}) {
    const ModelConfig expected = overridden(model, {.yarn_factor = 4});
    for (const ConfigOverrides& overrides : std::vector<ConfigOverrides>{
             {R"({"text_config": {"rope_parameters": {"rope_type": "yarn", "factor": 4}}})"},
             {R"({"rope_parameters": {"rope_type": "yarn", "factor": 4}})"},
             {R"({"rope_scaling": {"type": "yarn", "factor": 4.0}})"},
             {R"({"rope_scaling": {"type": "yarn", "factor": 2}})", 4},
             {R"({"max_position_embeddings": 1048576,
                  "rope_scaling": {"type": "yarn", "original_max_position_embeddings": 262144}})"}}) {
      const ModelConfig actual = overridden(model, overrides);
      EXPECT_EQ(actual.rope_frequencies, expected.rope_frequencies) << model << overrides.hf_overrides;
      EXPECT_EQ(actual.rope_scale, expected.rope_scale);
      EXPECT_EQ(actual.max_positions, expected.max_positions);
    }
  }
}

TEST(Overrides, ChangeOrRemoveTheYarnOfAConfig) {
  const ModelFolder folder;
  folder.write_config(published_config("QwQ-32B"), R"({"rope_scaling":
      {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}})");
  const auto window = [&](const char* overrides) {
    return read_config(folder.path(), {overrides}).model.max_positions;
  };
  EXPECT_EQ(window(""), 131072);
  EXPECT_EQ(window(R"({"rope_parameters": {"factor": 2}})"), 65536);
  EXPECT_EQ(window(R"({"rope_scaling": null})"), 40960);
  EXPECT_TRUE(read_config(folder.path(), {R"({"tie_word_embeddings": true})"}).layout.ties_head);
}

TEST(Overrides, ThatAreWrongNameTheirFlag) {
  for (const auto& [overrides, message] : std::vector<std::pair<ConfigOverrides, const char*>>{
           {{"{"}, "--hf-overrides is not valid JSON"},
           {{"[]"}, "--hf-overrides must be a JSON object"},
           {{std::string(1000, '[')}, "--hf-overrides is nested"},
           {{R"({"text_config": 1})"}, "text_config in --hf-overrides"},
           {{R"({"head_dim": 96})"}, "with --hf-overrides: head_dim is 96"},
           {{"", 0.5}, "--yarn-factor is 0.5"},
           {{"", NAN}, "--yarn-factor is nan"},
           {{R"({"rope_scaling": {"type": "llama3"}})", 2}, "for --yarn-factor"}}) {
    EXPECT_THAT(error_of([&overrides = overrides] { overridden("QwQ-32B", overrides); }), HasSubstr(message));
  }
}

TEST(Config, RefusesByNameWhatWeCannotCompute) {
  constexpr const char* kDense = "Qwen3-0.6B";
  constexpr const char* kNext = "Qwen3-Coder-Next";
  constexpr const char* kFp8 = "Qwen3.5-27B-FP8";
  const std::vector<std::array<const char*, 3>> cases = {
      {kFp8, R"({"model_type": "qwen4_exp"})", R"(model_type is "qwen4_exp")"},
      {kDense, R"({"model_type": "qwen3_moe"})", R"(model_type is "qwen3_moe")"},
      {kDense, R"({"model_type": null})", "model_type is missing"},
      {kFp8, R"({"quantization_config": {"quant_method": "bitsandbytes"}})",
       R"(quant_method is "bitsandbytes")"},
      {kDense, R"({"quantization_config": {"quant_method": "gptq", "bits": 3}})", "bits is 3"},
      {kDense, R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 16}})",
       "group_size is 16"},
      {kDense,
       R"({"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true}})",
       "desc_act is true"},
      {kDense, R"({"quantization_config": {"quant_method": "auto-round", "packing_format": "mlx"}})",
       R"(packing_format is "mlx")"},
      {kDense,
       R"({"quantization_config": {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "extra_config": {"a.b": {"bits": 2}}}})",
       "extra_config.a.b.bits is 2"},
      {kDense,
       R"({"quantization_config": {"quant_method": "auto-round", "packing_format": "auto_round", "rotation_config": {"a": 1}}})",
       "rotations"},
      {kDense, R"({"quantization_config": {"quant_method": "gptq", "checkpoint_format": "marlin"}})",
       R"(checkpoint_format is "marlin")"},
      {kDense, R"({"quantization_config": {"quant_method": "awq", "bits": 4, "version": "GEMV"}})",
       R"(version is "GEMV")"},
      {kDense,
       R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}})",
       "format is"},
      {kDense,
       R"({"quantization_config": {"quant_method": "compressed-tensors", "format": "int-quantized", "transform_config": {"a": 1}}})",
       "rotations"},
      {kFp8, R"({"quantization_config": {"weight_block_size": [64, 64]}})", "weight_block_size is [64,64]"},
      {kDense, R"({"quantization_config": {"bits": 4}})", "quant_method is missing"},
      {kFp8, R"({"text_config": {"intermediate_size": 192}})", "only whole blocks of 128 x 128"},
      {kFp8, R"({"text_config": {"output_gate_type": "sigmoid"}})", "text_config.output_gate_type is"},
      {kFp8, R"({"text_config": {"attn_output_gate": false}})", "attn_output_gate is false"},
      {kFp8, R"({"text_config": {"num_hidden_layers": 63}})", "a list of 63 layers"},
      {kFp8, R"({"text_config": {"rope_parameters": {"rope_type": "longrope"}}})",
       R"(rope_type is "longrope")"},
      {kFp8, R"({"text_config": {"rope_scaling": {"type": "yarn"}}})", "rope_scaling.factor is missing"},
      {kDense, R"({"rope_scaling": {"type": "yarn", "factor": 0.5}})", "factor is 0.5"},
      {kDense, R"({"rope_parameters": {"full_attention": {"rope_theta": 5}}})", "one set of values"},
      {kDense, R"({"rope_scaling": {"rope_type": "llama3"}})", "rope_scaling.factor is missing"},
      {kDense, R"({"rope_theta": 0})", "rope_theta is 0"},
      {kDense, R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor is 0.5"},
      {kNext, R"({"partial_rotary_factor": 0.3})", "partial_rotary_factor is 0.3"},
      {kNext, R"({"partial_rotary_factor": 2})", "partial_rotary_factor is 2"},
      {kDense, R"({"use_sliding_window": true, "max_window_layers": 20})", "use_sliding_window is true"},
      {kDense, R"({"num_hidden_layers": 1, "layer_types": ["sliding_attention"]})", "sliding_attention"},
      {kDense, R"({"num_hidden_layers": 1, "layer_types": ["linear_attention"]})", "linear_attention"},
      {kDense, R"({"hidden_act": "gelu"})", R"(hidden_act is "gelu")"},
      {kDense, R"({"attention_bias": true})", "attention_bias is true"},
      {kDense, R"({"model_type": "llama", "mlp_bias": true})", "mlp_bias is true"},
      {kDense, R"({"head_dim": 96})", "head_dim is 96"},
      {"QwQ-32B", R"({"num_attention_heads": 64})", "heads of 80"},
      {kDense, R"({"hidden_size": 1000})", "hidden_size is 1000, but must be a multiple of 64"},
      {kDense, R"({"intermediate_size": 3000})", "intermediate_size is 3000"},
      {kDense, R"({"num_key_value_heads": 5})", "num_key_value_heads is 5"},
      {kDense, R"({"num_attention_heads": 17, "num_key_value_heads": 1})", "1 to 16 of the 17 query heads"},
      {kDense, R"({"vocab_size": "many"})", R"(vocab_size is "many")"},
      {kDense, R"({"vocab_size": 1e18})", "vocab_size is 1e+18"},
      {kDense, R"({"num_hidden_layers": 2.5})", "num_hidden_layers is 2.5"},
      {kDense, R"({"rms_norm_eps": -1})", "rms_norm_eps is -1"},
      {kDense, R"({"tie_word_embeddings": "yes"})", "tie_word_embeddings is"},
      {kDense, R"({"eos_token_id": ["x"]})", "eos_token_id is"},
      {kNext, R"({"norm_topk_prob": false})", "norm_topk_prob is false"},
      {kNext, R"({"shared_expert_intermediate_size": 1024})", "shared_expert_intermediate_size is 1024"},
      {kNext, R"({"mlp_only_layers": [0]})", "mlp_only_layers is [0]"},
      {kNext, R"({"decoder_sparse_step": 2})", "decoder_sparse_step is 2"},
      {kNext, R"({"num_experts": 513})", "num_experts is 513"},
      {kNext, R"({"num_experts": 8})", "num_experts_per_tok is 10"},
      {kNext, R"({"num_experts_per_tok": 16})", "num_experts_per_tok is 16"},
      {kNext, R"({"linear_key_head_dim": 64})", "linear_key_head_dim is 64"},
      {kNext, R"({"linear_value_head_dim": 256})", "linear_value_head_dim is 256"},
      {kNext, R"({"linear_conv_kernel_dim": 3})", "linear_conv_kernel_dim is 3"},
      {kNext, R"({"linear_num_value_heads": 24})", "linear_num_value_heads is 24"},
      {kNext, R"({"full_attention_interval": 0})", "full_attention_interval is 0"},
  };
  const ModelFolder folder;
  for (const auto& [model, patch, message] : cases) {
    folder.write_config(published_config(model), patch);
    EXPECT_THAT(folder.error(LoadFormat::kDummy), HasSubstr(message)) << patch;
  }
}

TEST(Config, ThatIsDamagedNamesItsFile) {
  const ModelFolder folder;
  EXPECT_THAT(folder.error(), HasSubstr("config.json: No such file"));
  const std::string deep = std::string(200000, '[') + std::string(200000, ']');
  for (const auto& [text, message] : std::vector<std::pair<std::string, const char*>>{
           {"", "config.json is not valid JSON"},
           {published_config("QwQ-32B").substr(0, 100), "config.json is not valid JSON"},
           {"[1]", "config.json does not hold a JSON object"},
           {R"({"model_type": )" + deep + R"(, "a": 1})", "model_type is a nested array"},
           {"version https://git-lfs.github.com/spec/v1\n", "config.json is a Git LFS pointer"}}) {
    folder.write("config.json", text);
    EXPECT_THAT(folder.error(), HasSubstr(message));
  }
  folder.write_config(published_config("QwQ-32B"));
  folder.write("generation_config.json", "{");
  EXPECT_THAT(folder.error(), HasSubstr("generation_config.json is not valid JSON"));
}

TEST(Config, WhenMutatedIsRefusedOrCoherent) {
  std::mt19937 random(1);
  const ModelFolder folder;
  int num_accepted = 0;
  for (const char* model : {"Qwen3-0.6B", "Qwen3-Coder-Next", "Qwen3.5-0.8B"}) {
    folder.write_config(published_config(model));
    const std::string sound = read_file(folder.path() / "config.json");
    for (int round = 0; round < 500; ++round) {
      folder.write("config.json", mutate(sound, sound.size(), random));
      error_of([&] {
        const Checkpoint checkpoint(folder.path(), LoadFormat::kDummy);
        const ModelConfig& config = checkpoint.config();
        EXPECT_EQ(checkpoint.tensors().layers.size(), config.layers.size());
        EXPECT_EQ(config.hidden_size % kColumnMultiple, 0);
        EXPECT_TRUE(std::ranges::all_of(config.rope_frequencies,
                                        [](float value) { return value > 0 && value <= 1; }));
        ++num_accepted;
      });
    }
  }
  EXPECT_GT(num_accepted, 100);
  EXPECT_LT(num_accepted, 1000);
}

}  // namespace
}  // namespace qwick
