#include "checkpoint/vision_files.h"

#include "checkpoint/config_fields.h"
#include "checkpoint/model_file.h"

namespace qwick {
namespace {

using nlohmann::json;

// Far above any published tower.
constexpr int kMaxBlocks = 256;
constexpr int kMaxWidth = 4096;
constexpr int kMaxMlpWidth = 1 << 15;
constexpr int kMaxTableSide = 256;
constexpr int kMaxFrames = 1 << 16;
constexpr double kMaxPixels = 1e12;

constexpr const char* kOnlySize = "no other size is supported";

void expect_patches(const Fields& holder, const char* merge_key) {
  holder.expect("patch_size", kPatchSide, kOnlySize);
  holder.expect("temporal_patch_size", kPatchFrames, kOnlySize);
  holder.expect(merge_key, kTokenSide / kPatchSide, kOnlySize);
}

VisionShape read_shape(const Fields& tower, int hidden_size) {
  expect_patches(tower, "spatial_merge_size");
  tower.expect("in_channels", 3, "pictures are RGB");
  tower.expect("hidden_act", "gelu_pytorch_tanh", "no other activation is supported");
  tower.expect("deepstack_visual_indexes", json::array(), "deepstack is not supported");
  tower.expect("out_hidden_size", hidden_size, "that is the decoder's hidden size");
  if (const std::optional<Fields> rope = tower.section("rope_parameters")) {
    rope->expect("rope_theta", kVisionRopeBase, "no other base is supported");
  }
  VisionShape shape{.width = tower.width("hidden_size", kMaxWidth),
                    .num_heads = tower.count("num_heads", kMaxWidth),
                    .mlp_width = tower.count("intermediate_size", kMaxMlpWidth),
                    .output_width = hidden_size};
  shape.head_size = shape.width / shape.num_heads;
  if (shape.width != 64 * shape.num_heads && shape.width != 72 * shape.num_heads) {
    tower.refuse("num_heads", "such that heads have 64 or 72 values");
  }
  const int table_size = tower.count("num_position_embeddings", kMaxTableSide * kMaxTableSide,
                                     shape.table_side * shape.table_side);
  shape.table_side = static_cast<int>(std::sqrt(table_size));
  if (shape.table_side * shape.table_side != table_size) tower.refuse("num_position_embeddings", "a square");
  return shape;
}

// The sections say how many of RoPE's pairs each axis gets, and the axes take them in turn.
void expect_alternating_axes(const Fields& text, int num_pairs) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const std::optional<Fields> rope = text.section(key);
    if (!rope) continue;
    constexpr const char* kReason = "the three axes must take RoPE's pairs in turn";
    rope->expect("mrope_interleaved", true, kReason);
    rope->expect("mrope_section", {(num_pairs + 2) / 3, (num_pairs + 1) / 3, num_pairs / 3}, kReason);
  }
}

VisionTokens read_tokens(const Fields& top, int vocab_size) {
  VisionTokens tokens;
  for (const auto& [key, token] : {std::pair{"vision_start_token_id", &tokens.start},
                                   {"vision_end_token_id", &tokens.end},
                                   {"image_token_id", &tokens.image_pad},
                                   {"video_token_id", &tokens.video_pad}}) {
    *token = top.count(key, vocab_size - 1, *token < vocab_size ? std::optional(*token) : std::nullopt);
  }
  return tokens;
}

// Calls read(fields) with a processor's settings, if the folder has any. From version 5 on, transformers
// saves those of all processors in one file, and prefers that.
template <typename Read>
void read_processor(const std::filesystem::path& folder, const char* section, const char* own_file,
                    const Read& read) {
  if (const std::filesystem::path path = folder / kProcessorsFile; exists(path)) {
    const json root = read_object(path);
    if (const auto fields = Fields(root, path.string() + ": ").section(section)) return read(*fields);
  }
  if (const std::filesystem::path path = folder / own_file; exists(path)) {
    read(Fields(read_object(path), path.string() + ": "));
  }
}

// The "edges" are areas.
void read_areas(const Fields& processor, int64_t& least, int64_t& most) {
  const auto read = [](const Fields& holder, const char* key, int64_t& area) {
    area = static_cast<int64_t>(std::clamp(holder.positive(key, area), 1.0, kMaxPixels));
  };
  if (const std::optional<Fields> size = processor.section("size")) {
    read(*size, "shortest_edge", least);
    read(*size, "longest_edge", most);
  }
  read(processor, "min_pixels", least);
  read(processor, "max_pixels", most);
  least = std::min(least, most);
}

std::array<double, 3> read_channels(const Fields& processor, const char* key, double least) {
  std::array values = {0.5, 0.5, 0.5};
  const json* given = processor.find(key);
  for (size_t channel = 0; given != nullptr && channel < values.size(); ++channel) {
    const json& value = given->is_array() && given->size() == values.size() ? (*given)[channel] : *given;
    values[channel] = value.is_number() ? value.get<double>() : -1;
    if (values[channel] < least || values[channel] > 255) {
      processor.refuse(key, fmt::format("one or three numbers from {} to 255", least));
    }
  }
  return values;
}

void read_levels(const Fields& processor, VisionShape& shape) {
  expect_patches(processor, "merge_size");
  processor.expect("resample", 3, "resizing is bicubic");
  for (const char* step : {"do_rescale", "do_normalize"})
    processor.expect(step, true, "it cannot be left out");
  const double factor = processor.positive("rescale_factor", 1 / 255.0);
  const std::array means = read_channels(processor, "image_mean", 0);
  const std::array deviations = read_channels(processor, "image_std", 0.001);
  for (size_t channel = 0; channel < means.size(); ++channel) {
    shape.pixel_scales[channel] = static_cast<float>(factor / deviations[channel]);
    shape.pixel_offsets[channel] = static_cast<float>(-means[channel] / deviations[channel]);
  }
}

void read_video(const Fields& processor, VisionConfig& config) {
  VisionShape own;
  read_levels(processor, own);
  if (own.pixel_scales != config.shape.pixel_scales || own.pixel_offsets != config.shape.pixel_offsets) {
    processor.refuse("image_mean", "the same as for pictures, and so must image_std");
  }
  read_areas(processor, config.min_video_pixels, config.max_video_pixels);
  config.frames_per_second = processor.positive("fps", config.frames_per_second);
  config.max_frames = processor.count("max_frames", kMaxFrames, config.max_frames);
  config.min_frames =
      std::min(processor.count("min_frames", kMaxFrames, config.min_frames), config.max_frames);
}

class TowerReader {
 public:
  TowerReader(const VisionConfig& config, TensorSource& source, std::string prefix)
      : config_(config), source_(source), prefix_(std::move(prefix)), width_(config.shape.width) {}

  VisionTensors read() {
    using enum VectorRole;
    const VisionShape& shape = config_.shape;
    VisionTensors tensors{
        .patch_weights =
            vector("patch_embed.proj.weight", {width_, 3, kPatchFrames, kPatchSide, kPatchSide}, kTable),
        .patch_bias = vector("patch_embed.proj.bias", {width_}, kBias),
        .positions =
            vector("pos_embed.weight", {int64_t{shape.table_side} * shape.table_side, width_}, kTable)};
    for (int i = 0; i < config_.num_blocks; ++i) {
      const std::string block = fmt::format("blocks.{}.", i);
      tensors.blocks.push_back(
          {{norm(block + "norm1"), linear(block + "attn.qkv", 3 * width_, width_),
            linear(block + "attn.proj", width_, width_)},
           {norm(block + "norm2"), linear(block + "mlp.linear_fc1", shape.mlp_width, width_),
            linear(block + "mlp.linear_fc2", width_, shape.mlp_width)}});
    }
    tensors.merger = {norm("merger.norm"),
                      linear("merger.linear_fc1", shape.merged_width(), shape.merged_width()),
                      linear("merger.linear_fc2", shape.output_width, shape.merged_width())};
    return tensors;
  }

 private:
  std::vector<float> vector(const std::string& name, const Shape& shape, VectorRole role) {
    return source_.vector(prefix_ + name, shape, role);
  }

  LayerNormTensors norm(const std::string& module) {
    return {vector(module + ".weight", {width_}, VectorRole::kGain),
            vector(module + ".bias", {width_}, VectorRole::kBias)};
  }

  LinearTensors linear(const std::string& module, int outputs, int inputs) {
    return {source_.matrix(prefix_ + module + ".weight", {outputs, inputs}, MatrixRole::kSensitive),
            vector(module + ".bias", {outputs}, VectorRole::kBias)};
  }

  const VisionConfig& config_;
  TensorSource& source_;
  std::string prefix_;
  int width_;
};

}  // namespace

VisionConfig read_tower_config(const Fields& top, const Fields& text, const ModelConfig& model) {
  const std::optional<Fields> tower = top.section("vision_config");
  if (!tower) top.refuse("vision_config", "the tower's shape");
  expect_alternating_axes(text, model.attention.rotary_size / 2);
  return {read_shape(*tower, model.hidden_size), tower->count("depth", kMaxBlocks),
          read_tokens(top, model.vocab_size)};
}

void read_picture_processor(const Fields& processor, VisionConfig& config) {
  read_levels(processor, config.shape);
  read_areas(processor, config.min_picture_pixels, config.max_picture_pixels);
}

VisionConfig read_vision_config(const Fields& top, const Fields& text, const ModelConfig& model,
                                const std::filesystem::path& folder) {
  VisionConfig config = read_tower_config(top, text, model);
  read_processor(folder, "image_processor", kPictureProcessorFile,
                 [&](const Fields& processor) { read_picture_processor(processor, config); });
  read_processor(folder, "video_processor", kVideoProcessorFile,
                 [&](const Fields& processor) { read_video(processor, config); });
  return config;
}

std::optional<VisionTensors> read_vision_tensors(const VisionConfig& config, TensorSource& source) {
  for (const std::string prefix : {"model.visual.", "visual."}) {
    if (source.holds(prefix + "patch_embed.proj.weight", true) ||
        source.holds(prefix + "merger.norm.bias", true)) {
      return TowerReader(config, source, prefix).read();
    }
  }
  return std::nullopt;
}

}  // namespace qwick
