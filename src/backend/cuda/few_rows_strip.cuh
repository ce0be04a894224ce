#pragma once

// The unit of a few-row product: kStripBytes of each of 16 weight rows, fetched and multiplied by one warp.
// The weights are the tensor cores' 16-row operand, and the step's rows their 8-column one.

#include "backend/cuda/matrix.h"
#include "backend/cuda/mma.cuh"

namespace qwick::cuda::few_rows {

constexpr int kTileRows = 16;

// Strip `index` of the rows from `row` on. It meets the values that start at `input_offset`.
struct StripPlace {
  const Weights& weights;
  int row;
  int index;
  int input_offset = 0;
};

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

__device__ inline Strip make_strip(const StripPlace& upper, const Weights& lower, int lower_row) {
  const Weights& weights = upper.weights;
  return {weights.at(upper.row, upper.index),
          lower.at(lower_row, upper.index),
          weights.scale_at(upper.row, upper.index),
          lower.scale_at(lower_row, upper.index),
          weights.format,
          weights.row_bytes,
          kTileRows,
          upper.input_offset + upper.index * weights.strip_columns()};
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
    stream_async_16(buffer.bytes + piece_offset(row, piece), upper, row < strip.num_rows);
    stream_async_16(buffer.bytes + piece_offset(row + 8, piece), lower, row + 8 < strip.num_rows);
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

// Adds a strip's product to `sums`. find_input(offset) gives the values that it meets in this lane's row.
//
// A lane holds bytes [16 t, 16 t + 16) of each half of its two rows. That is not the order in which the
// tensor cores number columns, but any order will do if the input is taken in the same one.
template <typename FindInput>
__device__ void multiply_strip(const StripBytes& strip, const StripHeader& stored_header,
                               FindInput find_input, float (&sums)[4]) {
  const int g = lane_index() / 4;
  const int t = lane_index() % 4;
  const StripHeader header = stored_header;
  uint4 upper[2];
  uint4 lower[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    upper[half] = load_as<uint4>(strip.bytes + piece_offset(g, 4 * half + t));
    lower[half] = load_as<uint4>(strip.bytes + piece_offset(g + 8, 4 * half + t));
  }
  const Bf16* input = find_input(header.input_offset);
  if (header.format == WeightFormat::kFp8Block) {
    float halves[2][4] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 first = load_as<uint4>(input + 64 * half + 16 * t);
      const uint4 second = load_as<uint4>(input + 64 * half + 16 * t + 8);
      const auto step = [&](uint32_t upper_four, uint32_t lower_four, uint32_t b0, uint32_t b1) {
        const uint2 a = widen_fp8(upper_four);
        const uint2 b = widen_fp8(lower_four);
        mma(halves[half], {a.x, b.x, a.y, b.y}, b0, b1);
      };
      step(upper[half].x, lower[half].x, first.x, first.y);
      step(upper[half].y, lower[half].y, first.z, first.w);
      step(upper[half].z, lower[half].z, second.x, second.y);
      step(upper[half].w, lower[half].w, second.z, second.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] +=
          (halves[0][i] + halves[1][i]) * kFp8Rebias * (i < 2 ? header.upper_scale : header.lower_scale);
    }
    return;
  }
  const uint4 values[2] = {load_as<uint4>(input + 8 * t), load_as<uint4>(input + 32 + 8 * t)};
  const auto add = [&](auto format, auto convert) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 a = upper[half];
      const uint4 b = lower[half];
      mma<format.value>(sums, {a.x, b.x, a.y, b.y}, convert(values[half].x), convert(values[half].y));
      mma<format.value>(sums, {a.z, b.z, a.w, b.w}, convert(values[half].z), convert(values[half].w));
    }
  };
  if (header.format == WeightFormat::kBf16) {
    add(std::integral_constant<WeightFormat, WeightFormat::kBf16>(), [](uint32_t pair) { return pair; });
  } else {
    add(std::integral_constant<WeightFormat, WeightFormat::kF16>(),
        [](uint32_t pair) { return bf16_to_f16(pair); });
  }
}

}  // namespace qwick::cuda::few_rows
