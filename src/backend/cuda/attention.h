#pragma once

// Paged causal attention. The query heads that share a KV head are packed into one tile, and where there are
// too few tiles to fill the card, their keys are split among blocks and the partial results merged.

#include <type_traits>

#include "backend/cuda/step.h"

namespace qwick::cuda {

// Keys and values are each [page, KV head, kPageTokens, head_size].
struct KvPages {
  CUtensorMap key_boxes{};  // for BF16 on Hopper
  CUtensorMap value_boxes{};
  uint8_t* keys = nullptr;
  uint8_t* values = nullptr;
  KvFormat format = KvFormat::kBf16;
};

struct AttentionPartials {
  float* outputs = nullptr;   // [partial row, head, head_size], each normalised by its own keys
  float* log_sums = nullptr;  // [partial row, head]: log2 of the sum of its keys' weights
};

struct Attention {
  KvPages pages;
  AttentionShape shape;
  Divisor group{1};  // the query heads of a KV head
  DeviceStep step;
  Rows<Bf16> projected;
  float key_scale = 1;
  float value_scale = 1;
  int first_key = 0;
  AttentionPartials partials;
  Rows<Bf16> out;

  constexpr int page_row(int page, int kv_head) const {
    return (page * shape.num_kv_heads + kv_head) * kPageTokens;
  }
};

struct QueryKeyNorms {
  const float* query_gain = nullptr;  // null for no norms
  const float* key_gain = nullptr;
  float epsilon = 0;
};

constexpr int kShortTileQueries = 16;
constexpr int kShortStageKeys = 32;  // a short tile takes so many at a time
constexpr int long_tile_queries(const Gpu& gpu) { return gpu.is_hopper ? 128 : 64; }

// Norms and turns the queries in place and the keys on their way into the cache, and writes the values there.
// With no `out`, the queries are left alone.
void rotate_and_cache(const Gpu& gpu, const Attention& attention, int num_rows, const QueryKeyNorms& norms,
                      Rows<float2> turns);

void attend_short_tiles(const Gpu& gpu, const Attention& attention, int num_tiles);
void attend_long_tiles_on_any_card(const Gpu& gpu, const Attention& attention, int num_tiles);
void attend_long_tiles_on_hopper(const Gpu& gpu, const Attention& attention, int num_tiles);
void merge_split_rows(const Gpu& gpu, const Attention& attention, int num_split_rows);

// Calls `use` with the head size, and whether the cache is FP8, as compile-time constants.
template <typename Use>
void with_head_layout(const Attention& attention, Use use) {
  const auto with_size = [&](auto size) {
    attention.pages.format == KvFormat::kFp8 ? use(size, std::true_type()) : use(size, std::false_type());
  };
  switch (attention.shape.head_size) {
    case 64: return with_size(std::integral_constant<int, 64>());
    case 128: return with_size(std::integral_constant<int, 128>());
    default: return with_size(std::integral_constant<int, 256>());
  }
}

}  // namespace qwick::cuda
