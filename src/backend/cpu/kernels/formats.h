#pragma once

// How each floating-point format lies in memory, and how it is decoded. integer_layout.h has the others.
//
// A matrix is cut into panels of kPanelWidth outputs. A panel is a series of steps, and a step holds every
// output's weights for kDepth columns: as many as one 32-bit word of activations holds, which is one FP32
// value or a pair of BF16 ones. So a product reads each panel once from end to end, and has one output in
// each lane.
//
// A format gives:
//   Value       the stored type
//   kDepth      1 if a step decodes to FP32, 2 if to BF16 pairs
//   kHasScales  whether sums may be scaled after every kFp8Block columns
//   place       where among a step's outputs an output lies: wherever makes decoding cheapest
//   to_float    one weight, before any scale
//   decode      a whole step

#include <algorithm>
#include <array>

#include "backend/cpu/kernels/simd.h"
#include "quant/weight_format.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

constexpr int kPanelWidth = std::max(2 * kLanes, 16);
constexpr int kPanelVectors = kPanelWidth / kLanes;
using Step = Floats[kPanelVectors];

// sums + weights * activations, where each lane of the two holds kDepth values.
template <int kDepth>
HWY_INLINE Floats multiply_add(Floats weights, Floats activations, Floats sums) {
  if constexpr (kDepth == 2) {
    const hn::ScalableTag<hwy::bfloat16_t> pairs;
    Floats unused = splat(0);
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(pairs, weights),
                                         hn::BitCast(pairs, activations), sums, unused);
  } else {
    return hn::MulAdd(weights, activations, sums);
  }
}

struct F32Format {
  using Value = float;
  static constexpr int kDepth = 1;
  static constexpr bool kHasScales = false;
  static constexpr int place(int output) { return output; }
  static constexpr float to_float(Value value) { return value; }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    HWY_UNROLL(4)
    for (int i = 0; i < kPanelVectors; ++i) step[i] = load(values + i * kLanes);
  }
};

// Always FP32 arithmetic, since BF16 would drop three bits of each weight.
struct F16Format {
  using Value = uint16_t;
  static constexpr int kDepth = 1;
  static constexpr bool kHasScales = false;
  static constexpr int place(int output) { return output; }
  static constexpr float to_float(Value value) { return f16_to_float(value); }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    const hn::Rebind<uint16_t, decltype(kFloats)> bits;
    const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
    HWY_UNROLL(4)
    for (int i = 0; i < kPanelVectors; ++i) {
      step[i] = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::LoadU(bits, values + i * kLanes)));
    }
  }
};

#if HWY_NATIVE_DOT_BF16

struct Bf16Format {
  using Value = uint16_t;
  static constexpr int kDepth = 2;
  static constexpr bool kHasScales = false;
  static constexpr int place(int output) { return output; }
  static constexpr float to_float(Value value) { return bf16_to_float(value); }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    const hn::ScalableTag<uint16_t> bits;
    step[0] = hn::BitCast(kFloats, hn::LoadU(bits, values));
    step[1] = hn::BitCast(kFloats, hn::LoadU(bits, values + 2 * kLanes));
  }
};

// One byte of the BF16 form of each FP8 magnitude.
constexpr std::array<uint8_t, 128> fp8_table(int byte) {
  std::array<uint8_t, 128> table{};
  for (int code = 0; code < 128; ++code) table[code] = float_to_bf16(fp8_to_float(code)) >> (8 * byte);
  return table;
}

// Every FP8 value is exact in BF16. Its two bytes are looked up, then interleaved within 16-byte blocks.
struct Fp8Format {
  using Value = uint8_t;
  static constexpr int kDepth = 2;
  static constexpr bool kHasScales = true;
  static constexpr float kScaleFactor = 1;
  static constexpr int place(int output) {
    return output % kLanes / 4 * 8 + output / kLanes * 4 + output % 4;
  }
  static constexpr float to_float(Value value) { return fp8_to_float(value); }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    alignas(64) static constexpr auto kLow = fp8_table(0);
    alignas(64) static constexpr auto kHigh = fp8_table(1);
    const hn::ScalableTag<uint8_t> bytes;
    const auto codes = hn::LoadU(bytes, values);
    const auto sign = hn::Set(bytes, 0x80);
    const auto magnitudes = hn::IndicesFromVec(bytes, hn::AndNot(sign, codes));
    const auto low =
        hn::TwoTablesLookupLanes(hn::Load(bytes, &kLow[0]), hn::Load(bytes, &kLow[64]), magnitudes);
    const auto high = hn::OrAnd(
        hn::TwoTablesLookupLanes(hn::Load(bytes, &kHigh[0]), hn::Load(bytes, &kHigh[64]), magnitudes), codes,
        sign);
    step[0] = hn::BitCast(kFloats, hn::InterleaveLower(bytes, low, high));
    step[1] = hn::BitCast(kFloats, hn::InterleaveUpper(bytes, low, high));
  }
};

#else

// Each word holds two outputs that are a vector apart, so that a shift and a mask widen them.
struct Bf16Format {
  using Value = uint16_t;
  static constexpr int kDepth = 1;
  static constexpr bool kHasScales = false;
  static constexpr int place(int output) {
    return output / (2 * kLanes) * (2 * kLanes) + output % kLanes * 2 + output / kLanes % 2;
  }
  static constexpr float to_float(Value value) { return bf16_to_float(value); }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    const hn::ScalableTag<uint16_t> bits;
    HWY_UNROLL(2)
    for (int i = 0; i < kPanelVectors; i += 2) {
      const auto words = hn::BitCast(kWords, hn::LoadU(bits, values + i * kLanes));
      step[i] = hn::BitCast(kFloats, hn::ShiftLeft<16>(words));
      step[i + 1] = hn::BitCast(kFloats, hn::And(words, hn::Set(kWords, 0xffff0000)));
    }
  }
};

// Moved into the fields of an F16, an FP8 value is exactly 256 times too small, subnormal or not.
struct Fp8Format {
  using Value = uint8_t;
  static constexpr int kDepth = 1;
  static constexpr bool kHasScales = true;
  static constexpr float kScaleFactor = 256;
  static constexpr int place(int output) { return output; }
  static constexpr float to_float(Value value) { return fp8_to_float(value); }

  static HWY_INLINE void decode(const Value* values, Step& step) {
    const hn::ScalableTag<int16_t> bits;
    const hn::Rebind<int8_t, decltype(bits)> bytes;
    const hn::Half<decltype(bits)> half_bits;
    const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
    HWY_UNROLL(2)
    for (int i = 0; i < kPanelVectors; i += 2) {
      const auto codes =
          hn::PromoteTo(bits, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(values + i * kLanes)));
      const auto fields = hn::AndNot(hn::Set(bits, 0x4000), hn::ShiftLeft<7>(codes));
      step[i] = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::LowerHalf(half_bits, fields)));
      step[i + 1] = hn::PromoteTo(kFloats, hn::BitCast(halves, hn::UpperHalf(half_bits, fields)));
    }
  }
};

#endif

// Where a weight lies in its panel.
template <typename Format>
constexpr int panel_index(int output, int column) {
  constexpr int kDepth = Format::kDepth;
  return (column / kDepth * kPanelWidth + Format::place(output)) * kDepth + column % kDepth;
}

// Returns visit(Format{}) for a floating-point format.
template <typename Visit>
decltype(auto) visit_format(WeightFormat format, const Visit& visit) {
  switch (format) {
    case WeightFormat::kF16: return visit(F16Format{});
    case WeightFormat::kF32: return visit(F32Format{});
    case WeightFormat::kFp8Row:
    case WeightFormat::kFp8Block: return visit(Fp8Format{});
    default: return visit(Bf16Format{});
  }
}

// How many activations a word holds for a product with this format. For the integer ones, four bytes.
inline int depth_of(WeightFormat format) {
  if (is_integer(format)) return 4;
  return visit_format(format, []<typename Format>(Format) { return Format::kDepth; });
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
