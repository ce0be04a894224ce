#pragma once

// The vector types and arithmetic that the kernels share.

#include <hwy/cache_control.h>
#include <hwy/highway.h>
// Needs the header above.
#include <hwy/contrib/math/math-inl.h>

#include <cmath>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<uint32_t> kWords;
using Floats = hn::Vec<decltype(kFloats)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kCacheLineBytes = 64;

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }
HWY_INLINE Floats load(const float* values) { return hn::LoadU(kFloats, values); }
HWY_INLINE void store(Floats vector, float* values) { hn::StoreU(vector, kFloats, values); }
HWY_INLINE float sum_of(Floats vector) { return hn::ReduceSum(kFloats, vector); }

// For x <= 0. Results too small to matter become 0, since subnormal numbers are slow.
HWY_INLINE Floats exp_of_negative(Floats x) {
  const Floats lowest = splat(-60);
  const Floats zero_or_nan = hn::IfThenZeroElse(hn::Lt(x, lowest), x);
  return hn::IfThenElse(hn::Ge(x, lowest), hn::Exp(kFloats, zero_or_nan), zero_or_nan);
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
