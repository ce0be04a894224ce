#pragma once

// A row-major strip: kStripBytes of each of 16 weight rows. The weights are the tensor cores' 16-row operand,
// and the step's rows their 8-column one.

#include "backend/cuda/few_rows_kernel.cuh"

namespace qwick::cuda::few_rows {

constexpr int kRowMajorSlotBytes = kTileRows * kStripBytes;

// Odd rows swap their halves, so that the two rows that a quarter of a warp reads share no bank.
__device__ inline int piece_offset(int row, int piece) {
  return row * kStripBytes + (piece ^ (row % 2 * 4)) * 16;
}

// Eight lanes fetch a strip, each one `piece` of every row. Its upper and lower eight rows are kStep apart,
// and may be of different matrices. Rows past a matrix's end are read too: see padded_rows.
template <int kStep>
__device__ void request_rows(const StripPlace& place, const Weights& lower_weights, int lower_row, int piece,
                             const Slot& slot) {
  const Weights& weights = place.weights;
  const uint8_t* upper = weights.at(place.row, place.index) + 16 * piece;
  const uint8_t* lower = lower_weights.at(lower_row, place.index) + 16 * piece;
  // With a part of its address in a uniform register, ptxas 13.0 miscompiles stream_async_16.
  uint32_t even = shared_address(slot.bytes + piece_offset(0, piece));
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, 31, %2;" : "+r"(even) : "r"(lane_index()), "r"(__activemask()));
  char* to[2] = {static_cast<char*>(__cvta_shared_to_generic(even)),
                 static_cast<char*>(__cvta_shared_to_generic(even ^ 64))};
  const int step = kStep * weights.row_bytes;
#pragma unroll
  for (int row = 0; row < 8; ++row, upper += step, lower += step) {
    stream_async_16(to[row % 2] + row * kStripBytes, upper);
    stream_async_16(to[row % 2] + (row + 8) * kStripBytes, lower);
  }
  if (weights.format == WeightFormat::kFp8Block && piece < 2) {
    copy_async_4(&slot.header->upper_scale + piece,
                 (piece == 0 ? weights : lower_weights).scale_at(place.row, place.index));
  }
}

__device__ inline uint32_t bf16_to_f16(uint32_t pair) {
  const float2 values = unpack_bf16(pair);
  return pack_f16(values.x, values.y);
}

// A lane holds bytes [16 t, 16 t + 16) of each half of its two rows. That is not the order in which the
// tensor cores number columns, but any order will do if the input is taken in the same one.
__device__ inline float4 multiply_rows(const Slot& slot, int lane, const Bf16* rows) {
  const int input_offset = slot.header->input_offsets[lane / 4];
  // Lanes with no token load nothing, which saves shared memory a third of its work.
  const auto load_input = [&](int offset) {
    return input_offset != kNoInput ? load_as<uint4>(rows + input_offset + offset) : uint4{};
  };
  const int t = lane % 4;
  const WeightFormat format = slot.header->format;
  const auto for_each_half = [&](auto visit) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const char* upper = slot.bytes + (piece_offset(lane / 4, t) ^ 64 * half);
      visit(half, load_as<uint4>(upper), load_as<uint4>(upper + 8 * kStripBytes));
    }
  };
  float sums[4] = {};
  if (format == WeightFormat::kFp8Block) {
    const auto step = [&](uint32_t upper_four, uint32_t lower_four, uint32_t b0, uint32_t b1) {
      const uint2 a = widen_fp8(upper_four);
      const uint2 b = widen_fp8(lower_four);
      mma(sums, {a.x, b.x, a.y, b.y}, b0, b1);
    };
    for_each_half([&](int half, uint4 upper, uint4 lower) {
      const uint4 first = load_input(64 * half + 16 * t);
      const uint4 second = load_input(64 * half + 16 * t + 8);
      step(upper.x, lower.x, first.x, first.y);
      step(upper.y, lower.y, first.z, first.w);
      step(upper.z, lower.z, second.x, second.y);
      step(upper.w, lower.w, second.z, second.w);
    });
    const float upper = slot.header->upper_scale;
    const float lower = slot.header->lower_scale;
    return float4{sums[0], sums[1], sums[2], sums[3]} * kFp8Rebias * float4{upper, upper, lower, lower};
  }
  const auto add = [&](auto known_format, auto convert) {
    for_each_half([&](int half, uint4 a, uint4 b) {
      const uint4 values = load_input(32 * half + 8 * t);
      mma<known_format.value>(sums, {a.x, b.x, a.y, b.y}, convert(values.x), convert(values.y));
      mma<known_format.value>(sums, {a.z, b.z, a.w, b.w}, convert(values.z), convert(values.w));
    });
  };
  if (__builtin_expect(format == WeightFormat::kBf16, true)) {
    add(std::integral_constant<WeightFormat, WeightFormat::kBf16>(), [](uint32_t pair) { return pair; });
  } else {
    add(std::integral_constant<WeightFormat, WeightFormat::kF16>(),
        [](uint32_t pair) { return bf16_to_f16(pair); });
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

}  // namespace qwick::cuda::few_rows
