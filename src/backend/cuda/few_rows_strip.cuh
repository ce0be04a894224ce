#pragma once

// The unit of a few-row product: kStripBytes of each of 16 weight rows, fetched and multiplied by one warp.
// The weights are the tensor cores' 16-row operand, and the step's rows their 8-column one.

#include "backend/cuda/matrix.h"
#include "backend/cuda/mma.cuh"

namespace qwick::cuda::few_rows {

constexpr int kTileRows = 16;

// The upper and the lower eight rows may be of different matrices.
struct Strip {
  const uint8_t* upper;
  const uint8_t* lower;
  const float* upper_scale;
  const float* lower_scale;
  WeightFormat format;
  int row_bytes;
  int num_rows;
  int input_offset;  // of the values that it meets
};

__device__ inline Strip make_strip(const Weights& upper, int upper_row, const Weights& lower, int lower_row,
                                   int index, int input_offset) {
  return {upper.at(upper_row, index),
          lower.at(lower_row, index),
          upper.scale_at(upper_row, index),
          lower.scale_at(lower_row, index),
          upper.format,
          upper.row_bytes,
          kTileRows,
          input_offset + index * upper.strip_columns()};
}

// A strip in shared memory.
struct StripBytes {
  char bytes[kTileRows * kStripBytes];
};

struct alignas(16) StripHeader {
  float upper_scale;
  float lower_scale;
  WeightFormat format;
  int input_offset;
};

// Odd rows swap their halves, so that the two rows that a quarter of a warp reads share no bank.
__device__ inline int piece_offset(int row, int piece) {
  return row * kStripBytes + (piece ^ (row % 2 * 4)) * 16;
}

// Eight lanes fetch a strip, each one `piece` of every row.
__device__ inline void request(const Strip& strip, int piece, StripBytes& buffer, StripHeader& header) {
  const uint8_t* upper = strip.upper + 16 * piece;
  const uint8_t* lower = strip.lower + 16 * piece;
#pragma unroll
  for (int row = 0; row < 8; ++row, upper += strip.row_bytes, lower += strip.row_bytes) {
    if (row < strip.num_rows) copy_async_16(buffer.bytes + piece_offset(row, piece), upper);
    if (row + 8 < strip.num_rows) copy_async_16(buffer.bytes + piece_offset(row + 8, piece), lower);
  }
  header.format = strip.format;
  header.input_offset = strip.input_offset;
  if (strip.format == WeightFormat::kFp8Block && piece < 2) {
    copy_async_4(piece == 0 ? &header.upper_scale : &header.lower_scale,
                 piece == 0 ? strip.upper_scale : strip.lower_scale);
  }
}

__device__ inline uint32_t bf16_to_f16(uint32_t pair) {
  const float2 values = unpack_bf16(pair);
  return pack_f16(values.x, values.y);
}

// Adds the products of kCount neighbouring strips, which have one format, to `sums`.
//
// A lane holds bytes [16 t, 16 t + 16) of each half of its two rows. That is not the order in which the
// tensor cores number columns, but any order will do if the input is taken in the same one.
template <WeightFormat kFormat, int kCount>
__device__ void multiply_strips(const StripBytes* strips, const StripHeader* headers, const Bf16* input,
                                float (&sums)[4]) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
#pragma unroll
  for (int strip = 0; strip < kCount; ++strip) {
    const StripHeader header = headers[strip];
    const Bf16* values = input + header.input_offset;
    float halves[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 upper = load_as<uint4>(strips[strip].bytes + piece_offset(g, 4 * half + t));
      const uint4 lower = load_as<uint4>(strips[strip].bytes + piece_offset(g + 8, 4 * half + t));
      if constexpr (kFormat == WeightFormat::kFp8Block) {
        const uint4 first = load_as<uint4>(values + 64 * half + 16 * t);
        const uint4 second = load_as<uint4>(values + 64 * half + 16 * t + 8);
        const auto step = [&](uint32_t upper_four, uint32_t lower_four, uint32_t b0, uint32_t b1) {
          const uint2 a = widen_fp8(upper_four);
          const uint2 b = widen_fp8(lower_four);
          mma(halves[half], {a.x, b.x, a.y, b.y}, b0, b1);
        };
        step(upper.x, lower.x, first.x, first.y);
        step(upper.y, lower.y, first.z, first.w);
        step(upper.z, lower.z, second.x, second.y);
        step(upper.w, lower.w, second.z, second.w);
      } else {
        uint4 x = load_as<uint4>(values + 32 * half + 8 * t);
        if constexpr (kFormat == WeightFormat::kF16) {
          x = {bf16_to_f16(x.x), bf16_to_f16(x.y), bf16_to_f16(x.z), bf16_to_f16(x.w)};
        }
        mma<kFormat>(halves[half], {upper.x, lower.x, upper.y, lower.y}, x.x, x.y);
        mma<kFormat>(halves[half], {upper.z, lower.z, upper.w, lower.w}, x.z, x.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float sum = halves[0][i] + halves[1][i];
      const float scale = i < 2 ? header.upper_scale : header.lower_scale;
      sums[i] += kFormat == WeightFormat::kFp8Block ? sum * kFp8Rebias * scale : sum;
    }
  }
}

template <int kCount>
__device__ void multiply_strips(const StripBytes* strips, const StripHeader* headers, const Bf16* input,
                                float (&sums)[4]) {
  switch (headers->format) {
    case WeightFormat::kFp8Block:
      return multiply_strips<WeightFormat::kFp8Block, kCount>(strips, headers, input, sums);
    case WeightFormat::kBf16:
      return multiply_strips<WeightFormat::kBf16, kCount>(strips, headers, input, sums);
    default: return multiply_strips<WeightFormat::kF16, kCount>(strips, headers, input, sums);
  }
}

}  // namespace qwick::cuda::few_rows
