#include "backend/cuda/attention.h"
#include "backend/cuda/kernel.cuh"

namespace qwick::cuda {
namespace {

constexpr int kThreads = 256;

// Each head of a row (query heads, then key heads, then value heads) takes head_size / 8 lanes of 8 values.
template <int kHeadSize, bool kIsFp8>
__global__ void __launch_bounds__(kThreads)
    rotate_kernel(const __grid_constant__ Attention attention, QueryKeyNorms norms, Rows<float2> turns,
                  int first_head) {
  constexpr int kLanes = kHeadSize / 8;
  release_successor();
  const AttentionShape& shape = attention.shape;
  const int row = blockIdx.x;
  if (row >= attention.step.counts->rows) return;
  const int num_heads = shape.num_heads + 2 * shape.num_kv_heads;
  const int own_head = first_head + (blockIdx.y * kThreads + threadIdx.x) / kLanes;
  const int head = min(own_head, num_heads - 1);  // spare lanes must still join the shuffles
  const int column = threadIdx.x % kLanes * 8;
  const bool is_query = head < shape.num_heads;
  const bool is_value = head >= shape.num_heads + shape.num_kv_heads;
  const ResolvedRow resolved = attention.step.rows[row];
  const ResolvedSequence sequence =
      is_value ? attention.step.sequences[resolved.sequence] : ResolvedSequence{};
  float4 gains[2];
  if (norms.query_gain != nullptr) {
    const float* gain = (is_query ? norms.query_gain : norms.key_gain) + column;
    gains[0] = load_as<float4>(gain);
    gains[1] = load_as<float4>(gain + 4);
  }
  wait_for_predecessor();

  Bf16* source =
      attention.projected[row] + column +
      (is_query ? head * shape.query_stride() : shape.key_offset() + (head - shape.num_heads) * kHeadSize);
  uint4 bits = load_as<uint4>(source);
  const int half = shape.rotary_size / 2;
  const bool is_turned = column < shape.rotary_size;
  float4 own_turns[4];  // cosine, sine, cosine, sine
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    own_turns[i] = is_turned ? load_as<float4>(turns[row] + column % half + 2 * i) : float4{1, 0, 1, 0};
  }
  float4 values[2] = {unpack_bf16(uint2{bits.x, bits.y}), unpack_bf16(uint2{bits.z, bits.w})};
  if (norms.query_gain != nullptr) {
    const float squares = lane_sum<kLanes>(dot(values[0], values[0]) + dot(values[1], values[1]));
    const float factor = rsqrtf(squares / kHeadSize + norms.epsilon);
    for (int i = 0; i < 2; ++i) values[i] = values[i] * factor * gains[i];
  }
  const int partner = lane_index() + (!is_turned ? 0 : column < half ? half / 8 : -half / 8);
  const auto turn = [&](float value, float cosine, float sine) {
    return value * cosine + __shfl_sync(kAllLanes, value, partner) * (column < half ? -sine : sine);
  };
  const auto turn_four = [&](float4 four, float4 first, float4 second) {
    return float4{turn(four.x, first.x, first.y), turn(four.y, first.z, first.w),
                  turn(four.z, second.x, second.y), turn(four.w, second.z, second.w)};
  };
  values[0] = turn_four(values[0], own_turns[0], own_turns[1]);
  values[1] = turn_four(values[1], own_turns[2], own_turns[3]);
  if (own_head >= num_heads) return;
  if (is_value) {
    values[0] = unpack_bf16(uint2{bits.x, bits.y});
    values[1] = unpack_bf16(uint2{bits.z, bits.w});
  }
  const uint2 narrow[2] = {pack_bf16(values[0]), pack_bf16(values[1])};
  bits = {narrow[0].x, narrow[0].y, narrow[1].x, narrow[1].y};
  if (is_query) return store_as(source, bits);

  using Eight = std::conditional_t<kIsFp8, ushort4, uint4>;
  const int kv_head = (head - shape.num_heads) % shape.num_kv_heads;
  const int offset = resolved.position % kPageTokens;
  Eight* page = reinterpret_cast<Eight*>(is_value ? attention.pages.values : attention.pages.keys) +
                static_cast<size_t>(attention.page_row(resolved.page, kv_head)) * kLanes + column / 8;
  if constexpr (kIsFp8) {
    const float inverse = 1 / (is_value ? attention.value_scale : attention.key_scale);
    const float4 low = values[0] * inverse;
    const float4 high = values[1] * inverse;
    page[offset * kLanes] = {pack_fp8(low.x, low.y), pack_fp8(low.z, low.w), pack_fp8(high.x, high.y),
                             pack_fp8(high.z, high.w)};
  } else {
    page[offset * kLanes] = bits;
  }
  // Long sequences read whole pages, and a weight of 0 would not cancel a stale NaN.
  if (is_value && !sequence.is_short() && row == sequence.first_row + sequence.num_rows - 1) {
    for (int later = offset + 1; later < kPageTokens; ++later) page[later * kLanes] = {};
  }
}

}  // namespace

void rotate_and_cache(const Gpu& gpu, const Attention& attention, int num_rows, const QueryKeyNorms& norms,
                      Rows<float2> turns) {
  const AttentionShape& shape = attention.shape;
  const int first_head = attention.out.values != nullptr ? 0 : shape.num_heads;
  const dim3 grid(
      num_rows,
      ceil_div((shape.num_heads - first_head + 2 * shape.num_kv_heads) * shape.head_size / 8, kThreads));
  with_head_layout(attention, [&](auto size, auto is_fp8) {
    launch<rotate_kernel<decltype(size)::value, decltype(is_fp8)::value>>(gpu, {grid, kThreads}, attention,
                                                                          norms, turns, first_head);
  });
}

}  // namespace qwick::cuda
