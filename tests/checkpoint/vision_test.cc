// The vision tower's settings and tensors, on variations of the tiny model.

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/checkpoint/model_folder.h"

namespace qwick {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;

const std::filesystem::path kTinyModel = "tiny-model/model";

// The names and shapes of the tiny model's tensors, with `prefix` in place of the tower's.
TestTensors tiny_tensors(const std::string& prefix) {
  const std::string usual = "model.visual.";
  TestTensors tensors;
  for (const auto& entry : std::filesystem::directory_iterator(kTinyModel)) {
    if (entry.path().extension() != ".safetensors") continue;
    std::istringstream file(read_file(entry.path()).substr(8));
    nlohmann::json header;
    file >> header;
    header.erase("__metadata__");
    for (const auto& [name, tensor] : header.items()) {
      tensors[name.starts_with(usual) ? prefix + name.substr(usual.size()) : name] = {tensor["dtype"],
                                                                                      tensor["shape"]};
    }
  }
  return tensors;
}

class Tower : public testing::Test {
 protected:
  void SetUp() override { folder_.write_config(config_); }
  ConfigFile read() const { return read_config(folder_.path()); }

  ModelFolder folder_;
  std::string config_ = read_file(kTinyModel / "config.json");
};

TEST_F(Tower, PublishedShapesAreRead) {
  for (const auto& [model, expected] :
       std::map<std::string, std::vector<int>>{{"Qwen3.5-0.8B", {12, 768, 64, 3072, 1024}},
                                               {"Qwen3.5-4B", {24, 1024, 64, 4096, 2560}},
                                               {"Qwen3.8-27B", {27, 1152, 72, 4304, 5120}}}) {
    const Checkpoint checkpoint(kPublishedModels / model, LoadFormat::kDummy);
    ASSERT_NE(checkpoint.vision(), nullptr) << checkpoint.why_no_vision();
    const auto& [config, tensors] = *checkpoint.vision();
    const VisionShape& shape = config.shape;
    EXPECT_EQ(
        std::vector({config.num_blocks, shape.width, shape.head_size, shape.mlp_width, shape.output_width}),
        expected);
    EXPECT_EQ(tensors.patch_weights.size(), shape.width * kPatchValues);
    EXPECT_EQ(tensors.positions.size(), 48 * 48 * shape.width);
    EXPECT_EQ(tensors.blocks.back().mlp.output.weights.columns, shape.mlp_width);
  }
  for (const auto& entry : std::filesystem::directory_iterator(kPublishedModels)) {
    if (!entry.is_directory()) continue;
    const bool has_tower = read_file(entry.path() / "config.json").find("vision_config") != std::string::npos;
    EXPECT_EQ(read_config(entry.path()).vision.has_value(), has_tower) << entry.path();
  }
}

TEST_F(Tower, TheTinyModelBringsItsOwnTokensAndAreas) {
  const Checkpoint checkpoint(kTinyModel);
  ASSERT_NE(checkpoint.vision(), nullptr) << checkpoint.why_no_vision();
  const VisionConfig& config = checkpoint.vision()->config;
  const auto [start, end, image_pad, video_pad] = config.tokens;
  EXPECT_THAT(std::vector({start, end, image_pad, video_pad}), ElementsAre(1999, 2000, 2002, 2003));
  EXPECT_EQ(config.max_picture_pixels, 147'456);
  EXPECT_EQ(config.max_video_pixels, 294'912);
  EXPECT_EQ(config.shape.pixel_scales, VisionShape().pixel_scales);
  EXPECT_EQ(config.shape.pixel_offsets, VisionShape().pixel_offsets);
}

TEST_F(Tower, ProcessorSettingsAreReadWhereverTransformersSavesThem) {
  folder_.write("preprocessor_config.json", R"({"size": {"shortest_edge": 2048, "longest_edge": 9000},
      "max_pixels": 8192, "min_pixels": null, "image_mean": [0, 0.25, 0.5], "image_std": 0.25})");
  VisionConfig config = read().vision.value();
  EXPECT_EQ(config.min_picture_pixels, 2048);
  EXPECT_EQ(config.max_picture_pixels, 8192);
  EXPECT_THAT(config.shape.pixel_offsets, ElementsAre(0, -1, -2));
  EXPECT_THAT(config.shape.pixel_scales, testing::Each(FloatEq(4.F / 255)));

  folder_.write("processor_config.json", R"({"image_processor": {"size": {"longest_edge": 4096}},
      "video_processor": {"fps": 0.5, "max_frames": 16, "size": {"longest_edge": 1e6}}})");
  config = read().vision.value();
  EXPECT_EQ(config.min_picture_pixels, 4096);
  EXPECT_EQ(config.max_video_pixels, 1'000'000);
  EXPECT_EQ(config.frames_per_second, 0.5);
  EXPECT_EQ(config.max_frames, 16);
}

TEST_F(Tower, OneThatCannotRunLeavesTheTextAndSaysWhy) {
  for (const auto& [patch, reason] : std::vector<std::pair<std::string, std::string>>{
           {R"({"vision_config": null})", "has no vision tower"},
           {R"({"language_model_only": true})", "language_model_only is true"},
           {R"({"vision_config": {"patch_size": 14}})", "patch_size is 14"},
           {R"({"vision_config": {"num_heads": 4}})", "heads have 64 or 72"},
           {R"({"vision_config": {"deepstack_visual_indexes": [1]}})", "deepstack"},
           {R"({"vision_config": {"out_hidden_size": 512}})", "out_hidden_size is 512"},
           {R"({"vision_config": {"num_position_embeddings": 50}})", "a square"},
           {R"({"image_token_id": 2048})", "image_token_id is 2048"},
           {R"({"text_config": {"rope_parameters": {"mrope_section": [16, 8, 8]}}})", "mrope_section"}}) {
    folder_.write_config(config_, patch);
    EXPECT_FALSE(read().vision);
    EXPECT_THAT(read().why_no_vision, HasSubstr(reason));
  }
  folder_.write_config(config_);
  EXPECT_THAT(read_config(folder_.path(), {.language_model_only = true}).why_no_vision,
              HasSubstr("--language-model-only"));
  folder_.write("video_preprocessor_config.json", R"({"image_mean": 0.4})");
  EXPECT_THAT(read().why_no_vision, HasSubstr("the same as for pictures"));
}

TEST_F(Tower, DamagedProcessorSettingsGiveUsableValuesOrAReason) {
  const std::string sound = read_file(kTinyModel / "preprocessor_config.json");
  std::mt19937 random(1);
  for (int i = 0; i < 300; ++i) {
    folder_.write("preprocessor_config.json", mutate(sound, sound.size(), random));
    const ConfigFile file = read();
    if (!file.vision) {
      EXPECT_THAT(file.why_no_vision, HasSubstr("preprocessor_config.json"));
      continue;
    }
    EXPECT_GE(file.vision->min_picture_pixels, 1);
    EXPECT_GE(file.vision->max_picture_pixels, file.vision->min_picture_pixels);
  }
}

TEST_F(Tower, TensorsMayBeAllThereOrAllAbsent) {
  TestTensors tensors = tiny_tensors("visual.");
  folder_.write_tensors(tensors, 1, /*is_sparse=*/true);
  EXPECT_NE(Checkpoint(folder_.path()).vision(), nullptr);

  tensors.erase("visual.blocks.1.norm2.bias");
  folder_.write_tensors(tensors, 1, /*is_sparse=*/true);
  EXPECT_THAT(folder_.error(), HasSubstr("lacks the tensor visual.blocks.1.norm2.bias"));

  std::erase_if(tensors, [](const auto& entry) { return entry.first.starts_with("visual."); });
  folder_.write_tensors(tensors, 1, /*is_sparse=*/true);
  const Checkpoint checkpoint(folder_.path());
  EXPECT_EQ(checkpoint.vision(), nullptr);
  EXPECT_THAT(checkpoint.why_no_vision(), HasSubstr("lack the weights"));
}

}  // namespace
}  // namespace qwick
