#pragma once

// The shape of a decoder, the same whichever family or file it came from.

#include <string>
#include <vector>

#include "base/numbers.h"

namespace qwick {

struct Range {
  int first = 0;
  int count = 0;
};

constexpr int kRankCounts[] = {1, 2, 4, 8};

// One of the processes that share a model.
struct Rank {
  int index = 0;
  int count = 1;

  constexpr bool leads() const { return index == 0; }
  // Its share of `total` things, which are cut only between units. No share is larger than an earlier one.
  constexpr Range share(int total, int unit = 1) const {
    const int num_units = ceil_div(total, unit);
    const int num_larger = num_units % count;
    const int first = unit * (num_units / count * index + (index < num_larger ? index : num_larger));
    const int size = unit * (num_units / count + (index < num_larger ? 1 : 0));
    return {first, first + size <= total ? size : total - first};
  }
  // Those whose logits it computes, in whole blocks of an FP8 head.
  constexpr Range tokens(int vocab_size) const { return share(vocab_size, 128); }
};

struct AttentionShape {
  int num_heads = 0;
  int num_kv_heads = 0;
  int head_size = 0;    // 64, 128 or 256
  int rotary_size = 0;  // leading values of a head that RoPE turns, in pairs (i, i + rotary_size / 2)
  bool has_gate = false;

  // A projected row is [for each head: query, then gate if any | keys | values].
  constexpr int query_stride() const { return has_gate ? 2 * head_size : head_size; }
  constexpr int key_offset() const { return num_heads * query_stride(); }
  constexpr int value_offset() const { return key_offset() + num_kv_heads * head_size; }
  constexpr int input_width() const { return value_offset() + num_kv_heads * head_size; }
  constexpr int output_width() const { return num_heads * head_size; }
};

constexpr int kDeltaHeadSize = 128;
constexpr int kConvTaps = 4;

// Gated DeltaNet.
struct DeltaShape {
  int num_key_heads = 0;
  int num_value_heads = 0;
  bool cycles_key_heads = false;  // value heads take the key heads in turn, as in Qwen3.5's GGUF files

  constexpr int heads_per_key() const { return num_value_heads / num_key_heads; }
  constexpr int key_head_of(int value_head) const {
    return cycles_key_heads ? value_head % num_key_heads : value_head / heads_per_key();
  }
  // The value heads of one key head, by an `index` below heads_per_key().
  constexpr int value_head_of(int key_head, int index) const {
    return cycles_key_heads ? index * num_key_heads + key_head : key_head * heads_per_key() + index;
  }

  // A projected row is [q | k | v | z | b | a]; the convolution covers the first three.
  constexpr int key_offset() const { return num_key_heads * kDeltaHeadSize; }
  constexpr int value_offset() const { return 2 * key_offset(); }
  constexpr int conv_width() const { return value_offset() + output_width(); }
  constexpr int z_offset() const { return conv_width(); }
  constexpr int b_offset() const { return z_offset() + output_width(); }
  constexpr int a_offset() const { return b_offset() + num_value_heads; }
  constexpr int input_width() const { return a_offset() + num_value_heads; }
  constexpr int output_width() const { return num_value_heads * kDeltaHeadSize; }
};

constexpr int kMaxExperts = 512;
constexpr int kMaxChosenExperts = 15;

struct FeedForwardShape {
  int width = 0;        // of the dense network, or of each expert, the shared one included
  int num_experts = 0;  // routed ones; 0 for a dense model
  int num_chosen = 0;
  // Where ranks share out whole experts: the routed ones in this rank's matrices.
  Range held{0, kMaxExperts};

  constexpr bool holds_all() const { return held.count == kMaxExperts; }
  constexpr bool holds(int expert) const { return expert >= held.first && expert < held.first + held.count; }
  constexpr bool adds_shared_expert() const { return held.first == 0; }
};

enum class MixerKind { kAttention, kDelta };

struct ModelConfig {
  std::string model_type;
  int hidden_size = 0;
  int vocab_size = 0;  // rows of the embedding, which may be more than the tokenizer defines
  int max_positions = 0;
  float norm_epsilon = 0;
  std::vector<MixerKind> layers;
  AttentionShape attention;
  DeltaShape delta;  // all zero where no layer has one
  FeedForwardShape feed_forward;
  std::vector<float> rope_frequencies;  // [rotary_size / 2], radians a position
  float rope_scale = 1;                 // YaRN multiplies each cosine and sine by this
  std::vector<TokenId> end_tokens;      // those that config.json and generation_config.json name
  Rank rank;                            // whose slice the shapes above describe

  // Each rank holds the residual stream divided by their number, which a norm undoes exactly. A rank then
  // adds its part of a layer's output as one rank would, and the ranks' average is the next stream, divided
  // again.
  float residual_scale() const { return 1.F / static_cast<float>(rank.count); }
  float residual_epsilon() const { return norm_epsilon * residual_scale() * residual_scale(); }
};

}  // namespace qwick
