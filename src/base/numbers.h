#pragma once

// Number types and their conversions. All of it is constexpr, so GPU kernels can call it too.

#include <bit>
#include <cstdint>

namespace qwick {

using TokenId = int32_t;

template <typename T>
constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

namespace detail {

// Widens a sign-free minifloat by placing its bits in an FP32 and correcting the exponent's bias.
template <int kMantissaBits, int kBias>
constexpr float widen(uint32_t magnitude) {
  if (magnitude < (1U << kMantissaBits)) {
    return static_cast<float>(magnitude) * std::bit_cast<float>((128U - kBias - kMantissaBits) << 23);
  }
  return std::bit_cast<float>((magnitude << (23 - kMantissaBits)) + ((127U - kBias) << 23));
}

// The inverse, rounding ties to even. The magnitude must be within the minifloat's range.
template <int kMantissaBits, int kBias>
constexpr uint32_t narrow(float magnitude) {
  constexpr int kDropped = 23 - kMantissaBits;
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  if (bits < ((128U - kBias) << 23)) {
    // Adding a number whose last place is the subnormal step makes the hardware round.
    constexpr uint32_t kMagic = (128U - kBias + kDropped) << 23;
    return std::bit_cast<uint32_t>(magnitude + std::bit_cast<float>(kMagic)) - kMagic;
  }
  const uint32_t rounded = bits + (1U << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  return (rounded - ((127U - kBias) << 23)) >> kDropped;
}

// Takes the sign from its bit, since no comparison tells -0 from 0.
template <int kMantissaBits, int kBias>
constexpr uint32_t narrow_signed(float value, float largest, uint32_t sign_bit) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const auto magnitude = std::bit_cast<float>(bits & 0x7fffffff);
  return narrow<kMantissaBits, kBias>(magnitude < largest ? magnitude : largest) | (bits >> 31) * sign_bit;
}

}  // namespace detail

constexpr float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

constexpr uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

constexpr float f16_to_float(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  const float value = magnitude >= 0x7c00 ? std::bit_cast<float>(0x7f800000U | (magnitude << 13))
                                          : detail::widen<10, 15>(magnitude);
  return (bits & 0x8000) != 0 ? -value : value;
}

// Saturates, where IEEE would give an infinity.
constexpr uint16_t float_to_f16(float value) { return detail::narrow_signed<10, 15>(value, 65504.F, 0x8000); }

// FP8 is E4M3 with no infinities: 0x7f is NaN.
constexpr float kFp8Max = 448.F;

constexpr float fp8_to_float(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7fU;
  const float value = magnitude == 0x7f ? std::bit_cast<float>(0x7fc00000U) : detail::widen<3, 7>(magnitude);
  return (bits & 0x80) != 0 ? -value : value;
}

// Saturates.
constexpr uint8_t float_to_fp8(float value) { return detail::narrow_signed<3, 7>(value, kFp8Max, 0x80); }

// Random bits from a counter (SplitMix64), so that any thread on any device draws the same ones.
constexpr uint64_t random_bits(uint64_t seed, uint64_t counter) {
  uint64_t bits = seed + (counter + 1) * 0x9e3779b97f4a7c15ULL;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9ULL;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111ebULL;
  return bits ^ (bits >> 31);
}

}  // namespace qwick
