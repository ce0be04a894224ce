#pragma once

// The vector types and arithmetic that the kernels share.

#include <hwy/highway.h>

#include <cmath>
#include <numbers>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
constexpr hn::ScalableTag<int32_t> kInts;
constexpr hn::ScalableTag<uint8_t> kBytes;
using Floats = hn::Vec<decltype(kFloats)>;
using Words = hn::Vec<decltype(kWords)>;
using Ints = hn::Vec<decltype(kInts)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kCacheLineBytes = 64;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* values) { return hn::LoadU(kFloats, values); }
HWY_INLINE void store(Floats vector, float* values) { hn::StoreU(vector, kFloats, values); }
HWY_INLINE float sum_of(Floats vector) { return hn::ReduceSum(kFloats, vector); }

HWY_INLINE Words splat_word(uint32_t word) { return hn::Set(kWords, word); }
// Vector `index` of an array of any type.
HWY_INLINE Words load_words(const void* values, int index) {
  return hn::BitCast(kWords, hn::LoadU(kBytes, static_cast<const uint8_t*>(values) + index * sizeof(Words)));
}
HWY_INLINE void store_words(Words vector, void* values, int index) {
  hn::StoreU(hn::BitCast(kBytes, vector), kBytes, static_cast<uint8_t*>(values) + index * sizeof(Words));
}

// For x <= 0, to about two units in the last place. Results too small to matter become 0, since subnormal
// numbers are slow, and NaN stays NaN. Highway's Exp does neither, and takes twice the instructions.
HWY_INLINE Floats exp_of_negative(Floats x) {
  // x = n ln 2 + r. Adding this constant rounds n, and leaves it in the lowest bits with the exponent's bias.
  const Floats rounder = splat(0x1.8p23F + 127);
  const Floats biased = hn::MulAdd(x, splat(std::numbers::log2e_v<float>), rounder);
  const Floats n = hn::Sub(biased, rounder);
  const Floats r = hn::MulAdd(n, splat(2.12194440e-4F), hn::MulAdd(n, splat(-0.693359375F), x));
  // Fitted for the least relative error on [-ln 2 / 2, ln 2 / 2].
  Floats series = hn::MulAdd(r, splat(0.00829023452F), splat(0.0418984113F));
  series = hn::MulAdd(series, r, splat(0.166676401F));
  series = hn::MulAdd(series, r, splat(0.49999146F));
  series = hn::MulAdd(series, r, splat(0.999999705F));
  series = hn::MulAdd(series, r, splat(1));
  const Floats power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, biased)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-60)), hn::Mul(series, power));
}

HWY_INLINE Floats sigmoid(Floats x) {
  const Floats decayed = exp_of_negative(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::IfNegativeThenElse(x, decayed, splat(1)), hn::Add(decayed, splat(1)));
}

HWY_INLINE float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

HWY_INLINE Floats silu(Floats x) { return hn::Mul(x, sigmoid(x)); }

// `size` is a multiple of 2 * kLanes.
HWY_INLINE float dot(const float* left, const float* right, int size) {
  Floats even = splat(0);
  Floats odd = splat(0);
  for (int i = 0; i < size; i += 2 * kLanes) {
    even = hn::MulAdd(load(left + i), load(right + i), even);
    odd = hn::MulAdd(load(left + i + kLanes), load(right + i + kLanes), odd);
  }
  return sum_of(hn::Add(even, odd));
}

HWY_INLINE float inverse_rms(const float* values, int size, float epsilon) {
  return 1 / std::sqrt(dot(values, values, size) / static_cast<float>(size) + epsilon);
}

// out = values * factor, and times `gains` unless that is null.
HWY_INLINE void scale(const float* values, float factor, const float* gains, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats scaled = hn::Mul(load(values + i), splat(factor));
    store(gains != nullptr ? hn::Mul(scaled, load(gains + i)) : scaled, out + i);
  }
}

// Asks for a line to be brought to the second-level cache. The address need not be valid.
HWY_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
