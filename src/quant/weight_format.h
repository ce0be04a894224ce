#pragma once

#include <cstddef>
#include <cstdint>

#include "base/numbers.h"

namespace qwick {

enum class WeightFormat : int32_t {
  kF32,  // vectors and scales only
  kBf16,
  kF16,
  kFp8Block,  // E4M3 values, each multiplied by the scale of its kFp8Block x kFp8Block tile
};

constexpr int kFp8Block = 128;

// Every matrix has a multiple of this many columns; FP8 ones have whole blocks both ways.
constexpr int kColumnMultiple = 64;

constexpr size_t value_bytes(WeightFormat format) {
  return format == WeightFormat::kF32 ? 4 : format == WeightFormat::kFp8Block ? 1 : 2;
}

constexpr const char* format_name(WeightFormat format) {
  switch (format) {
    case WeightFormat::kF32: return "F32";
    case WeightFormat::kBf16: return "BF16";
    case WeightFormat::kF16: return "F16";
    case WeightFormat::kFp8Block: return "FP8";
  }
  return "";
}

// Weights that are made up in place, to measure speed without a checkpoint.
struct RandomWeights {
  uint64_t seed = 0;
  float deviation = 0;

  // The one scale of every FP8 block: no draw lies beyond 3.5 deviations.
  constexpr float fp8_scale() const { return deviation * 3.5F / kFp8Max; }

  // The stored bits of value `index`. A sum of four uniform draws is near enough to a normal one.
  constexpr uint16_t bits(WeightFormat format, uint64_t index) const {
    const uint64_t draw = random_bits(seed, index);
    const auto sum =
        static_cast<int32_t>((draw & 0xffff) + (draw >> 16 & 0xffff) + (draw >> 32 & 0xffff) + (draw >> 48));
    const float normal = static_cast<float>(sum - 131070) * (1.7320508F / 65536);
    if (format == WeightFormat::kFp8Block) return float_to_fp8(normal * (kFp8Max / 3.5F));
    return format == WeightFormat::kF16 ? float_to_f16(normal * deviation)
                                        : float_to_bf16(normal * deviation);
  }
};

}  // namespace qwick
