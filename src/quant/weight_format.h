#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace qwick {

enum class WeightFormat : int32_t {
  kF32,
  kBf16,
  kF16,
  kFp8Block,  // E4M3 values, each multiplied by the scale of its kFp8Block x kFp8Block tile
  kFp8Row,    // E4M3 values, each multiplied by the scale of its row
  // The rest are integer formats, which integer_blocks.h decodes.
  kInt8Row,  // signed bytes, each multiplied by the scale of its row
  // GPTQ, AWQ and compressed-tensors, as blocks of 32 or 128 values with one scale and one zero point.
  kInt4Group32,
  kInt4Group128,
  kInt8Group32,
  kInt8Group128,
  // GGUF's types.
  kQ40,
  kQ41,
  kQ50,
  kQ51,
  kQ80,
  kQ2K,
  kQ3K,
  kQ4K,
  kQ5K,
  kQ6K,
  kIq1S,
  kIq1M,
  kIq2Xxs,
  kIq2Xs,
  kIq2S,
  kIq3Xxs,
  kIq3S,
  kIq4Nl,
  kIq4Xs,
  kMxfp4,
};

constexpr int kNumWeightFormats = static_cast<int>(WeightFormat::kMxfp4) + 1;

constexpr int kFp8Block = 128;

// Every matrix has a multiple of this many columns, and whole blocks in a row. Block FP8 has whole tiles.
constexpr int kColumnMultiple = 64;

// A row is a sequence of blocks.
struct FormatInfo {
  const char* name = "";
  int gguf_type = -1;
  int block_values = 1;
  int block_bytes = 0;
};

constexpr FormatInfo format_info(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32: return {"F32", 0, 1, 4};
    case WeightFormat::kBf16: return {"BF16", 30, 1, 2};
    case WeightFormat::kF16: return {"F16", 1, 1, 2};
    case WeightFormat::kFp8Block: return {"FP8", -1, 1, 1};
    case WeightFormat::kFp8Row: return {"FP8_ROW", -1, 1, 1};
    case WeightFormat::kInt8Row: return {"INT8_ROW", -1, 32, 32};
    case WeightFormat::kInt4Group32: return {"INT4_G32", -1, 32, 20};
    case WeightFormat::kInt4Group128: return {"INT4_G128", -1, 128, 68};
    case WeightFormat::kInt8Group32: return {"INT8_G32", -1, 32, 36};
    case WeightFormat::kInt8Group128: return {"INT8_G128", -1, 128, 132};
    case WeightFormat::kQ40: return {"Q4_0", 2, 32, 18};
    case WeightFormat::kQ41: return {"Q4_1", 3, 32, 20};
    case WeightFormat::kQ50: return {"Q5_0", 6, 32, 22};
    case WeightFormat::kQ51: return {"Q5_1", 7, 32, 24};
    case WeightFormat::kQ80: return {"Q8_0", 8, 32, 34};
    case WeightFormat::kQ2K: return {"Q2_K", 10, 256, 84};
    case WeightFormat::kQ3K: return {"Q3_K", 11, 256, 110};
    case WeightFormat::kQ4K: return {"Q4_K", 12, 256, 144};
    case WeightFormat::kQ5K: return {"Q5_K", 13, 256, 176};
    case WeightFormat::kQ6K: return {"Q6_K", 14, 256, 210};
    case WeightFormat::kIq1S: return {"IQ1_S", 19, 256, 50};
    case WeightFormat::kIq1M: return {"IQ1_M", 29, 256, 56};
    case WeightFormat::kIq2Xxs: return {"IQ2_XXS", 16, 256, 66};
    case WeightFormat::kIq2Xs: return {"IQ2_XS", 17, 256, 74};
    case WeightFormat::kIq2S: return {"IQ2_S", 22, 256, 82};
    case WeightFormat::kIq3Xxs: return {"IQ3_XXS", 18, 256, 98};
    case WeightFormat::kIq3S: return {"IQ3_S", 21, 256, 110};
    case WeightFormat::kIq4Nl: return {"IQ4_NL", 20, 32, 18};
    case WeightFormat::kIq4Xs: return {"IQ4_XS", 23, 256, 136};
    case WeightFormat::kMxfp4: return {"MXFP4", 39, 32, 17};
  }
  return {};
}

constexpr const char* format_name(WeightFormat format) { return format_info(format).name; }
constexpr bool is_integer(WeightFormat format) { return format >= WeightFormat::kInt8Row; }
constexpr bool is_fp8(WeightFormat format) {
  return format == WeightFormat::kFp8Block || format == WeightFormat::kFp8Row;
}
constexpr bool has_row_scales(WeightFormat format) {
  return format == WeightFormat::kFp8Row || format == WeightFormat::kInt8Row;
}

// For the floating-point formats and kInt8Row.
constexpr size_t value_bytes(WeightFormat format) {
  return format == WeightFormat::kF32 ? 4 : format <= WeightFormat::kF16 ? 2 : 1;
}

// What `count` values take, which must be whole blocks.
constexpr size_t stored_bytes(WeightFormat format, size_t count) {
  const FormatInfo info = format_info(format);
  return count / info.block_values * info.block_bytes;
}

// Weights that are made up in place, to measure speed without a checkpoint.
struct RandomWeights {
  uint64_t seed = 0;
  float deviation = 0;

  // The one scale of every FP8 block: no draw lies beyond 3.5 deviations.
  constexpr float fp8_scale() const { return deviation * 3.5F / kFp8Max; }

  // The one scale of every row, where the format has row scales.
  constexpr float row_scale(WeightFormat format) const {
    return format == WeightFormat::kInt8Row ? deviation / 73.9F : fp8_scale();
  }

  // The stored bits of floating-point value `index`; random_blocks.h has the integer formats. A sum of four
  // uniform draws is near enough to a normal one.
  constexpr uint32_t bits(WeightFormat format, uint64_t index) const {
    const uint64_t draw = random_bits(seed, index);
    const auto sum =
        static_cast<int32_t>((draw & 0xffff) + (draw >> 16 & 0xffff) + (draw >> 32 & 0xffff) + (draw >> 48));
    const float normal = static_cast<float>(sum - 131070) * (1.7320508F / 65536);
    if (is_fp8(format)) return float_to_fp8(normal * (kFp8Max / 3.5F));
    if (format == WeightFormat::kF32) return std::bit_cast<uint32_t>(normal * deviation);
    return format == WeightFormat::kF16 ? float_to_f16(normal * deviation)
                                        : float_to_bf16(normal * deviation);
  }
};

}  // namespace qwick
