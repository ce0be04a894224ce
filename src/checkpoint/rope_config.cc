#include "checkpoint/rope_config.h"

#include <numbers>

namespace qwick {
namespace {

constexpr int kMaxPositions = 1 << 26;
constexpr int kRotaryMultiple = 32;
constexpr double kMaxYarnFactor = 1024;

// Positions for each radian of pair `index`, rounded as transformers rounds it.
float period_of(float base, int index, int rotary_size) {
  const float exponent = static_cast<float>(2 * index) / static_cast<float>(rotary_size);
  return static_cast<float>(std::pow(double{base}, double{exponent}));
}

// Llama 3.1 slows the long waves down, leaves the short ones, and blends those between. PyTorch divides a
// number by a tensor as the product with its reciprocal, so this does too.
void scale_as_llama3(const Fields& rope, int max_positions, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor"));
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  const int trained = rope.count("original_max_position_embeddings", kMaxPositions, max_positions);
  if (factor < 1) rope.refuse("factor", "at least 1");
  if (high <= low) rope.refuse("high_freq_factor", "above low_freq_factor");
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(2 * std::numbers::pi);
    if (wavelength > static_cast<float>(trained / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(trained / high)) {
      const float blend = (1 / wavelength * static_cast<float>(trained) - static_cast<float>(low)) /
                          static_cast<float>(high - low);
      frequency = (1 - blend) * frequency / factor + blend * frequency;
    }
  }
}

// QwQ's and Qwen3's configs add 8,192 positions for the reply to the 32,768 that they were trained on, and
// Qwen's recipe for YaRN starts from the latter.
int trained_positions(const ModelConfig& model) {
  const bool is_padded =
      (model.model_type == "qwen2" || model.model_type == "qwen3") && model.max_positions == 40960;
  return is_padded ? 32768 : model.max_positions;
}

double yarn_scale(const Fields& rope, double factor) {
  const auto magnitude = [&](double weight) { return 0.1 * weight * std::log(factor) + 1; };
  const double weight = rope.nonzero("mscale", 0);
  const double common_weight = rope.nonzero("mscale_all_dim", 0);
  return rope.positive("attention_factor", weight != 0 && common_weight != 0
                                               ? magnitude(weight) / magnitude(common_weight)
                                               : magnitude(1));
}

// Pairs that turn fewer than beta_slow times in the trained window slow down by the factor, those that turn
// more than beta_fast times stay, and those between are blended.
void scale_as_yarn(const Fields& rope, float base, int trained, double factor, ModelConfig& model) {
  const int size = model.attention.rotary_size;
  const auto pair_turning = [&](double turns) {
    return size * std::log(trained / (turns * 2 * std::numbers::pi)) / (2 * std::log(double{base}));
  };
  double low = pair_turning(rope.nonzero("beta_fast", 32));
  double high = pair_turning(rope.nonzero("beta_slow", 1));
  if (rope.flag("truncate", true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1.0);
  if (low == high) high += 0.001;

  for (int i = 0; i < size / 2; ++i) {
    const float ramp = (static_cast<float>(i) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.F, 1.F);
    const float slowed = 1 / (static_cast<float>(factor) * period_of(base, i, size));
    model.rope_frequencies[i] = slowed * (1 - kept) + model.rope_frequencies[i] * kept;
  }
  model.rope_scale = static_cast<float>(yarn_scale(rope, factor));
  model.max_positions = static_cast<int>(std::min<double>(trained * factor, kMaxPositions));
}

void read_yarn(const Fields& rope, float base, std::optional<double> given_factor, int usual_trained,
               ModelConfig& model) {
  const int trained = rope.count("original_max_position_embeddings", kMaxPositions, usual_trained);
  // A config that gives two windows implies their ratio.
  std::optional<double> implied;
  if (model.max_positions > trained) implied = static_cast<double>(model.max_positions) / trained;
  const double factor = given_factor ? *given_factor : rope.positive("factor", implied);
  if (!(factor >= 1 && factor <= kMaxYarnFactor)) {
    if (given_factor) throw Error("--yarn-factor is {}, but must be from 1 to {}", factor, kMaxYarnFactor);
    rope.refuse("factor", fmt::format("from 1 to {}", kMaxYarnFactor));
  }
  scale_as_yarn(rope, base, trained, factor, model);
}

}  // namespace

// M-RoPE's sections are left to read_vision_config: for text its three axes are the same position.
void read_rope(const Fields& text, bool is_hybrid, std::optional<double> yarn_factor, ModelConfig& model) {
  model.max_positions = text.count("max_position_embeddings", kMaxPositions);
  const char* key = text.section("rope_scaling") ? "rope_scaling" : "rope_parameters";
  const std::optional<Fields> rope = text.section(key);
  if (rope && rope->has_sections()) text.refuse(key, "one set of values for all layers");
  // An override may put the older rope_scaling beside rope_parameters, which then still has the base.
  const std::optional<Fields> parameters = text.section("rope_parameters");
  const auto holder = [&](const char* field) -> const Fields& {
    if (rope && rope->find(field) != nullptr) return *rope;
    return parameters && parameters->find(field) != nullptr ? *parameters : text;
  };

  constexpr const char* kShare = "partial_rotary_factor";
  if (!is_hybrid) holder(kShare).expect(kShare, 1, "this architecture turns the whole head");
  const double share = holder(kShare).positive(kShare, is_hybrid ? 0.25 : 1);
  const int size = share <= 1 ? static_cast<int>(model.attention.head_size * share) : 0;
  if (size == 0 || size % kRotaryMultiple != 0) {
    holder(kShare).refuse(kShare, fmt::format("such that a multiple of {} of a head's {} values are turned",
                                              kRotaryMultiple, model.attention.head_size));
  }
  model.attention.rotary_size = size;

  const auto base = static_cast<float>(holder("rope_theta").positive("rope_theta", 10000));
  if (base <= 1) holder("rope_theta").refuse("rope_theta", "above 1");
  for (int i = 0; i < size / 2; ++i) model.rope_frequencies.push_back(1 / period_of(base, i, size));

  const nlohmann::json nothing = nlohmann::json::object();
  const Fields scaling = rope.value_or(Fields(nothing, ""));
  const char* type_key = scaling.find("rope_type") != nullptr ? "rope_type" : "type";
  const std::string type = scaling.text(type_key, "default");
  if (type == "yarn") {
    // Like transformers, take a config that asks for YaRN at its word about the window.
    read_yarn(scaling, base, yarn_factor, model.max_positions, model);
  } else if (yarn_factor) {
    if (type != "default") scaling.refuse(type_key, R"("default" or "yarn" for --yarn-factor)");
    read_yarn(scaling, base, yarn_factor, trained_positions(model), model);
  } else if (type == "llama3") {
    scale_as_llama3(scaling, model.max_positions, model.rope_frequencies);
  } else if (type != "default") {
    scaling.refuse(type_key, R"("default", "yarn" or "llama3": no other RoPE scaling is supported)");
  }
}

}  // namespace qwick
