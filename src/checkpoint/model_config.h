#pragma once

// The shape of a decoder, the same whichever family or file it came from.

#include <string>
#include <vector>

#include "base/numbers.h"

namespace qwick {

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
};

}  // namespace qwick
