#pragma once

// Decodes one run of a panel of integers, to the bytes that a dot product takes.

#include "backend/cpu/kernels/integer_layout.h"
#include "backend/cpu/kernels/points.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// A decoded byte is (level << shift) + zero. It is signed only if `zero` is 0.
struct ByteCoding {
  int shift = 0;
  int zero = 0;
};

// The cheapest coding with `zero` 0 or 128: a plain code at the top of a byte needs no more work.
constexpr ByteCoding wide_coding(WeightFormat format, bool is_signed) {
  const IntegerTraits traits = integer_traits(format);
  if (!traits.has_table && traits.zero == 0) return {};
  return {traits.has_table ? 0 : 8 - traits.code_bits, is_signed ? 0 : 128};
}

// A weight is scales[h] * (byte - zero) + offsets[h], where h is 1 in a run's second half if it has two
// scales.
struct DecodedRun {
  Words steps[kRunSteps][kPanelVectors];
  Floats scales[2][kPanelVectors];
  Floats offsets[2][kPanelVectors];
};

template <WeightFormat kFormat, ByteCoding kCoding>
class RunDecoder {
 public:
  static constexpr IntegerLayout kLayout = integer_layout(kFormat);

  static HWY_INLINE void decode(const std::byte* block, int index, DecodedRun& run) {
    const std::byte* codes = block + kLayout.codes_at(index);
    if constexpr (kLayout.points.index_bits == 0) {
      decode_planes(codes, run, std::make_integer_sequence<int, kRunSteps>());
    } else {
#if QWICK_SEARCHES_CODEBOOKS
      static_assert(kCoding.shift == 0 && kCoding.zero == 128);
      PointDecoder<kFormat>::decode(codes, run.steps);
#endif
    }
    HWY_UNROLL(4)
    for (int i = 0; i < kPanelVectors; ++i) decode_scales(block, index, i, run);
  }

 private:
  // Bits kFirst and up of a step's codes, where the coding wants them.
  template <int kFirst, int kBits, int kStep>
  static HWY_INLINE Words plane_bits(const std::byte* codes, int i) {
    constexpr int kFrom = kStep * kBits % 8;
    constexpr int kTo = kFirst + (kLayout.has_table ? 0 : kCoding.shift);
    Words bits = load_words(codes + (kFirst + kStep * kBits / 8) * kPanelWordBytes, i);
    if constexpr (kBits == 8) return bits;
    if constexpr (kFrom > kTo) bits = hn::ShiftRight<kFrom - kTo>(bits);
    if constexpr (kFrom < kTo) bits = hn::ShiftLeft<kTo - kFrom>(bits);
    return hn::And(bits, splat_word((((1U << kBits) - 1) << kTo) * blocks::kEachByte));
  }

  template <int kStep>
  static HWY_INLINE void decode_step(const std::byte* codes, Words (&step)[kPanelVectors]) {
    constexpr int kLowBits = kLayout.low_plane_bits();
    HWY_UNROLL(4)
    for (int i = 0; i < kPanelVectors; ++i) {
      step[i] = plane_bits<0, kLowBits, kStep>(codes, i);
      if constexpr (kLayout.code_bits > kLowBits) {
        step[i] = hn::Or(step[i], plane_bits<kLowBits, kLayout.code_bits - kLowBits, kStep>(codes, i));
      }
      if constexpr (kLayout.has_table) {
        alignas(16) static constexpr auto kTable = [] {
          std::array<uint8_t, 16> table{};
          for (int code = 0; code < 16; ++code) table[code] = level(kFormat, code) + kCoding.zero;
          return table;
        }();
        step[i] = hn::TableLookupBytes(hn::LoadDup128(kBytes, kTable.data()), step[i]);
      } else if constexpr (kLayout.zero != 0 && kCoding.zero == 0) {
        step[i] = hn::Xor(step[i], splat_word(0x80 * blocks::kEachByte));
      }
    }
  }

  template <int... kStep>
  static HWY_INLINE void decode_planes(const std::byte* codes, DecodedRun& run,
                                       std::integer_sequence<int, kStep...> /*unused*/) {
    (decode_step<kStep>(codes, run.steps[kStep]), ...);
  }

  static HWY_INLINE Floats halves(const std::byte* values, int i) {
    const hn::Rebind<hwy::float16_t, decltype(kFloats)> tag;
    return hn::PromoteTo(kFloats,
                         hn::LoadU(tag, reinterpret_cast<const hwy::float16_t*>(values) + i * kLanes));
  }

  static HWY_INLINE Floats to_floats(Words words) {
    return hn::ConvertTo(kFloats, hn::BitCast(kInts, words));
  }

  // Takes the lowest field from `fields`, and gives its value times unit / kDivisor.
  template <FieldCoding kField, int kDivisor>
  static HWY_INLINE Floats take_field(Words& fields, Floats unit) {
    constexpr float kFactor = 1.F / kDivisor;
    if constexpr (kField.bits == 0) return kFactor == 1 ? unit : hn::Mul(unit, splat(kFactor));
    Floats value = to_floats(hn::And(fields, splat_word((1U << kField.bits) - 1)));
    fields = hn::ShiftRight<kField.bits>(fields);
    if constexpr (kField.lowest != 0 || kFactor != 1) {
      value = hn::MulAdd(value, splat(kField.step * kFactor), splat(kField.lowest * kFactor));
    }
    return hn::Mul(value, unit);
  }

  static HWY_INLINE void decode_scales(const std::byte* block, unsigned index, int i, DecodedRun& run) {
    Floats unit = splat(1);
    Floats offset_unit = splat(0);
    if constexpr (kLayout.unit_kind == UnitKind::kHalf) {
      unit = halves(block, i);
      if constexpr (kLayout.has_offsets) offset_unit = halves(block + kLayout.offset_units_at(), i);
    } else if constexpr (kLayout.unit_kind == UnitKind::kExponent) {
      const hn::Rebind<uint8_t, decltype(kWords)> tag;
      const auto exponents = hn::LoadU(tag, reinterpret_cast<const uint8_t*>(block) + i * kLanes);
      unit = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::PromoteTo(kWords, exponents)));
    } else if constexpr (kLayout.unit_kind == UnitKind::kWithOffset) {
      const Words word = load_words(block, i);
      unit = hn::BitCast(kFloats, hn::And(word, splat_word(~0xffU)));
      offset_unit = hn::Mul(hn::Mul(unit, to_floats(hn::ShiftLeft<24>(word))), splat(-0x1p-24F));
    }

    Words fields = splat_word(0);
    if constexpr (constexpr int kBits = kLayout.run_field_bits(); kBits > 0) {
      const std::byte* words = block + kLayout.fields_at() + index * kBits / 32 * kPanelWordBytes;
      const int shift = static_cast<int>(index * kBits % 32);
      fields = hn::ShiftRightSame(load_words(words, i), shift);
      if constexpr (32 % kBits != 0) {
        const Words above = hn::ShiftLeft<1>(load_words(words + kPanelWordBytes, i));
        fields = hn::Or(fields, hn::ShiftLeftSame(above, 31 - shift));
      }
    }
    constexpr int kParts = kLayout.run_scales();
    constexpr int kDivisor = kLayout.unit_factor << kCoding.shift;
    HWY_UNROLL(2)
    for (int h = 0; h < kParts; ++h) run.scales[h][i] = take_field<kLayout.scale, kDivisor>(fields, unit);
    HWY_UNROLL(2)
    for (int h = 0; h < kParts; ++h) run.offsets[h][i] = take_field<kLayout.offset, 1>(fields, offset_unit);
  }
};

// The run that begins at `column` of a panel, with two scales and two offsets, and a zero of 128.
void unpack_run(WeightFormat format, const std::byte* panel, int column, DecodedRun& run);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
