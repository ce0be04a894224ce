#include "checkpoint/gguf_config.h"

#include <array>

#include "checkpoint/config_fields.h"
#include "checkpoint/vision_files.h"

namespace qwick {
namespace {

using nlohmann::json;

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  bool is_hybrid = false;
  bool has_experts = false;
};

constexpr std::array kArchitectures = {
    Architecture{"qwen35", "qwen3_5", true},
    Architecture{"qwen35moe", "qwen3_5_moe", true, true},
    Architecture{"qwen3next", "qwen3_next", true, true},
    Architecture{"qwen3", "qwen3"},
    Architecture{"qwen2", "qwen2"},
    Architecture{"llama", "llama"},
};

const Architecture& find_architecture(const GgufFile& model) {
  constexpr const char* kKey = "general.architecture";
  const auto* found = std::ranges::find(kArchitectures, model.text(kKey), &Architecture::name);
  if (found != kArchitectures.end()) return *found;
  if (model.text(kKey) == "clip")
    throw Error("{} is a vision tower, not a model: name the model, and this with --mmproj", model.name());
  std::vector<std::string_view> names;
  std::ranges::transform(kArchitectures, std::back_inserter(names), &Architecture::name);
  model.refuse(kKey, fmt::format("one of the supported architectures: {}", fmt::join(names, ", ")));
}

// Ollama's converter gives the hybrids llama.cpp's architecture names, but other keys and tensors.
void refuse_ollamas_layout(const GgufFile& model, const Architecture& architecture) {
  if (model.tensors().contains("blk.0.ssm_dt") ||
      model.has(fmt::format("{}.vision.block_count", architecture.name))) {
    throw Error(
        "{} is in Ollama's own layout, which is not supported. Use a GGUF file made for llama.cpp, such as "
        "those on the Hugging Face hub",
        model.name());
  }
}

// The keys that share a prefix.
class Keys {
 public:
  Keys(const GgufFile& file, std::string_view prefix) : file_(file), prefix_(std::string(prefix) + ".") {}

  // Null where the key is absent.
  json optional(const char* key) const {
    const std::optional<double> value = file_.number(prefix_ + key);
    if (!value) return nullptr;
    if (!std::isfinite(*value)) refuse(key, "finite");
    const bool is_whole = std::abs(*value) < 1e15 && *value == std::floor(*value);
    return is_whole ? json(static_cast<int64_t>(*value)) : json(*value);
  }

  json required(const char* key) const {
    json value = optional(key);
    if (value.is_null()) refuse(key, "a number");
    return value;
  }

  int count(const char* key, int least, std::optional<int> fallback = {}) const {
    constexpr int kMost = 1 << 20;
    const json value = optional(key);
    if (value.is_null() && fallback) return *fallback;
    if (!value.is_number_integer() || value < least || value > kMost)
      refuse(key, fmt::format("a whole number from {} to {}", least, kMost));
    return value.get<int>();
  }

  std::vector<double> list(const char* key) const { return file_.numbers(prefix_ + key); }
  std::string text(const char* key) const { return printable(file_.text(prefix_ + key)); }
  [[noreturn]] void refuse(const char* key, std::string_view need) const {
    file_.refuse(prefix_ + key, need);
  }

 private:
  const GgufFile& file_;
  std::string prefix_;
};

json rope_parameters(const Keys& keys, int head_size) {
  json rope = {{"rope_theta", keys.optional("rope.freq_base")},
               {"factor", keys.optional("rope.scaling.factor")},
               {"original_max_position_embeddings", keys.optional("rope.scaling.original_context_length")},
               {"attention_factor", keys.optional("rope.scaling.yarn_attn_factor")},
               {"beta_fast", keys.optional("rope.scaling.yarn_beta_fast")},
               {"beta_slow", keys.optional("rope.scaling.yarn_beta_slow")}};
  // A factor with no type is linear scaling.
  const std::string type = keys.text("rope.scaling.type");
  const bool is_scaled = !rope["factor"].is_null() && rope["factor"] != 0 && rope["factor"] != 1;
  if (type != "none" && is_scaled) rope["rope_type"] = type.empty() ? "linear" : type;
  if (const int turned = keys.count("rope.dimension_count", 1, 0); turned > 0)
    rope["partial_rotary_factor"] = static_cast<double>(turned) / head_size;
  if (std::vector<double> sections = keys.list("rope.dimension_sections"); !sections.empty()) {
    if (sections.size() == 4 && sections.back() == 0) sections.pop_back();
    rope["mrope_section"] = sections;
  }
  return rope;
}

void add_delta_rule(const Keys& keys, int num_layers, json& config) {
  const int head_size = keys.count("ssm.state_size", 1);
  const int num_value_heads = keys.count("ssm.time_step_rank", 1);
  config.update({{"linear_conv_kernel_dim", keys.required("ssm.conv_kernel")},
                 {"linear_key_head_dim", head_size},
                 {"linear_value_head_dim", keys.count("ssm.inner_size", 1) / num_value_heads},
                 {"linear_num_key_heads", keys.required("ssm.group_count")},
                 {"linear_num_value_heads", num_value_heads},
                 {"full_attention_interval", keys.optional("full_attention_interval")}});
  // It goes on through the MTP layers.
  const std::vector<double> are_recurrent = keys.list("attention.recurrent_layers");
  for (int i = 0; i < std::min<int64_t>(num_layers, std::ssize(are_recurrent)); ++i)
    config["layer_types"].push_back(are_recurrent[i] != 0 ? "linear_attention" : "full_attention");
}

// The embedding may lie in another shard.
json vocabulary_size(const GgufFile& model, const Keys& keys) {
  if (const auto found = model.tensors().find("token_embd.weight"); found != model.tensors().end())
    return found->second.shape.front();
  const size_t num_tokens = model.texts("tokenizer.ggml.tokens").size();
  return num_tokens > 0 ? json(num_tokens) : keys.required("vocab_size");
}

}  // namespace

json as_config_json(const GgufFile& model) {
  const Architecture& architecture = find_architecture(model);
  refuse_ollamas_layout(model, architecture);
  const Keys keys(model, architecture.name);
  const int num_mtp_layers = keys.count("nextn_predict_layers", 0, 0);
  const int num_layers = keys.count("block_count", num_mtp_layers + 1) - num_mtp_layers;
  const int hidden_size = keys.count("embedding_length", 1);
  const int num_heads = keys.count("attention.head_count", 1);
  const int head_size = keys.count("attention.key_length", 1, std::max(hidden_size / num_heads, 1));
  if (keys.count("attention.value_length", 1, head_size) != head_size)
    keys.refuse("attention.value_length", "the same as key_length");
  if (keys.count("attention.sliding_window", 0, 0) != 0)
    keys.refuse("attention.sliding_window", "0: sliding windows are not supported");

  json config = {{"model_type", architecture.model_type},
                 {"num_hidden_layers", num_layers},
                 {"mtp_num_hidden_layers", num_mtp_layers},
                 {"hidden_size", hidden_size},
                 {"vocab_size", vocabulary_size(model, keys)},
                 {"max_position_embeddings", keys.required("context_length")},
                 {"rms_norm_eps", keys.required("attention.layer_norm_rms_epsilon")},
                 {"num_attention_heads", num_heads},
                 {"num_key_value_heads", keys.optional("attention.head_count_kv")},
                 {"head_dim", head_size},
                 {"rope_parameters", rope_parameters(keys, head_size)},
                 // No key says so, and a head in another shard is still found.
                 {"tie_word_embeddings", !model.tensors().contains("output.weight")},
                 {"eos_token_id", json::array()}};
  if (architecture.is_hybrid) add_delta_rule(keys, num_layers, config);
  if (architecture.has_experts) {
    const int width = keys.count("expert_feed_forward_length", 1);
    config.update(
        {{"num_experts", keys.required("expert_count")},
         {"num_experts_per_tok", keys.required("expert_used_count")},
         {"moe_intermediate_size", width},
         {"shared_expert_intermediate_size", keys.count("expert_shared_feed_forward_length", 1, width)}});
  } else {
    if (keys.count("expert_count", 0, 0) != 0) keys.refuse("expert_count", "0: this architecture is dense");
    config["intermediate_size"] = keys.required("feed_forward_length");
  }
  for (const char* key : {"eos_token_id", "eot_token_id", "eom_token_id"}) {
    if (json token = Keys(model, "tokenizer.ggml").optional(key); !token.is_null())
      config["eos_token_id"].push_back(std::move(token));
  }
  return config;
}

VisionConfig read_gguf_vision_config(const GgufFile& tower, const GgufFile& model,
                                     const ModelConfig& config) {
  if (!config.model_type.starts_with("qwen3_5"))
    throw Error("{} is of an architecture that has no vision tower", model.name());
  if (tower.text("general.architecture") != "clip") tower.refuse("general.architecture", R"("clip")");
  if (tower.text("clip.projector_type") != "qwen3vl_merger")
    tower.refuse("clip.projector_type", R"("qwen3vl_merger")");
  const Keys keys(tower, "clip.vision");
  if (keys.count("projection_dim", 1) != config.hidden_size) {
    keys.refuse("projection_dim", fmt::format("{}: this tower belongs to another model", config.hidden_size));
  }
  if (std::ranges::any_of(keys.list("is_deepstack_layers"), [](double flag) { return flag != 0; }))
    keys.refuse("is_deepstack_layers", "all false: deepstack is not supported");
  const int64_t table_side = keys.count("image_size", kPatchSide) / kPatchSide;

  json root = as_config_json(model);
  root["vision_config"] = {{"depth", keys.required("block_count")},
                           {"hidden_size", keys.required("embedding_length")},
                           {"intermediate_size", keys.required("feed_forward_length")},
                           {"num_heads", keys.required("attention.head_count")},
                           {"patch_size", keys.required("patch_size")},
                           {"spatial_merge_size", keys.optional("spatial_merge_size")},
                           {"num_position_embeddings", table_side * table_side}};
  const std::vector<std::string_view> tokens = model.texts("tokenizer.ggml.tokens");
  for (const auto& [field, text] : {std::pair{"vision_start_token_id", "<|vision_start|>"},
                                    {"vision_end_token_id", "<|vision_end|>"},
                                    {"image_token_id", "<|image_pad|>"},
                                    {"video_token_id", "<|video_pad|>"}}) {
    if (const auto found = std::ranges::find(tokens, text); found != tokens.end())
      root[field] = found - tokens.begin();
  }
  json processor = {{"min_pixels", keys.optional("image_min_pixels")},
                    {"max_pixels", keys.optional("image_max_pixels")}};
  for (const char* key : {"image_mean", "image_std"}) {
    const std::vector<double> levels = keys.list(key);
    if (!std::ranges::all_of(levels, [](double level) { return std::isfinite(level); }))
      keys.refuse(key, "finite");
    if (!levels.empty()) processor[key] = levels;
  }
  const std::string prefix = tower.name() + ", read as a config: ";
  const Fields top(root, prefix);
  VisionConfig vision = read_tower_config(top, top, config);
  read_picture_processor(Fields(processor, prefix), vision);
  return vision;
}

}  // namespace qwick
