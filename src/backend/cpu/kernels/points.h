#pragma once

// The codes of the IQ1, IQ2 and IQ3 formats as points of their codebooks, which byte permutes look up 64 at a
// time. See PointCoding. A mask has a bit for each byte of a vector, or for each lane if signs are shared.

#include "backend/cpu/kernels/integer_layout.h"

#if QWICK_SEARCHES_CODEBOOKS

#include <cstring>

#include "quant/codebooks.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

void pack_points(WeightFormat format, const RunBand& band, std::byte* out);

// Four or eight codes without their signs, from a byte each to 16 bits in all.
constexpr uint16_t squeeze_point(uint64_t codes, int point_values) {
  const int bits = 16 / point_values;
  uint32_t squeezed = 0;
  for (int i = 0; i < point_values; ++i) {
    squeezed |= (codes >> (8 * i) & (bits == 2 ? 3 : 7)) << (bits * i);
  }
  return squeezed;
}

constexpr uint16_t squeezed_point(WeightFormat format, int index) {
  switch (format) {
    case WeightFormat::kIq2Xxs: return squeeze_point(kCodebooks.iq2_xxs[index], 8);
    case WeightFormat::kIq2Xs: return squeeze_point(kCodebooks.iq2_xs[index], 8);
    case WeightFormat::kIq2S: return squeeze_point(kCodebooks.iq2_s[index], 8);
    case WeightFormat::kIq3Xxs: return squeeze_point(kCodebooks.iq3_xxs[index], 4);
    case WeightFormat::kIq3S: return squeeze_point(kCodebooks.iq3_s[index], 4);
    default: return squeeze_point(kCodebooks.iq1[index], 8);
  }
}

// Decodes to level + 128.
template <WeightFormat kFormat>
class PointDecoder {
 public:
  static HWY_INLINE void decode(const std::byte* run, Words (&steps)[kRunSteps][kPanelVectors]) {
    constexpr int kIndexWords = kCoding.index_words();
    constexpr int kWordSteps = kRunSteps / kIndexWords;
    const std::byte* high_masks = run + kCoding.index_words() * kPanelWordBytes;
    const std::byte* sign_masks = high_masks + kCoding.high_bits() * kPanelWidth / 8;
    HWY_UNROLL(2)
    for (int word = 0; word < kIndexWords; ++word) {
      const Pair indexes{
          {load_words(run + word * kPanelWordBytes, 0).raw, load_words(run + word * kPanelWordBytes, 1).raw}};
      const std::byte* masks = high_masks + word * kHighMasks * kPanelVectors * sizeof(__mmask64);
      const Pair first = search<kHighMasks>(kBook[0].data(), indexes, masks);
      const Pair second = search<kHighMasks>(kBook[1].data(), indexes, masks);
      HWY_UNROLL(16)
      for (int n = 0; n < kWordSteps * kPanelVectors; ++n) {
        const int step = n / kPanelVectors;
        const int i = n % kPanelVectors;
        // With eight codes a point, a byte of `first` or `second` holds a step. With four, half of one.
        const __m512i codes = kCoding.point_values == 8
                                  ? spread<2>(step % 2 == 0 ? first.of[i] : second.of[i], step / 2)
                                  : spread<4>(join(first.of[i], second.of[i], step / 2), step % 2);
        steps[word * kWordSteps + step][i].raw = levels(codes, sign_masks, word * kWordSteps + step, i);
      }
    }
  }

 private:
  static constexpr PointCoding kCoding = integer_layout(kFormat).points;
  static constexpr int kHighMasks = kCoding.index_bits - 8;
  static constexpr int kNumPoints = 1 << kCoding.index_bits;
  static constexpr int kSignBit = kCoding.point_values == 8 ? 4 : 8;

  // One vector for each half of the panel, which share the loads of the book.
  struct Pair {
    __m512i of[kPanelVectors];
  };

  alignas(64) static constexpr auto kBook = [] {
    std::array<std::array<uint8_t, kNumPoints>, 2> book{};
    for (int i = 0; i < kNumPoints; ++i) {
      book[0][i] = squeezed_point(kFormat, i) & 0xff;
      book[1][i] = squeezed_point(kFormat, i) >> 8;
    }
    return book;
  }();

  // By sign, and by a byte whose lowest bits are a code.
  alignas(64) static constexpr auto kLevels = [] {
    std::array<std::array<uint8_t, 64>, 2> table{};
    for (int i = 0; i < 128; ++i)
      table[i / 64][i % 64] = 128 + level(kFormat, i % kSignBit + i / 64 * kSignBit);
    return table;
  }();

  template <typename Mask>
  static HWY_INLINE Mask mask_at(const std::byte* masks, int index) {
    Mask mask;
    std::memcpy(&mask, masks + index * sizeof(Mask), sizeof(Mask));
    return mask;
  }

  // Looks among the 2^(8 + kLevel) bytes at `book`.
  template <int kLevel>
  static HWY_INLINE Pair search(const uint8_t* book, const Pair& indexes, const std::byte* masks) {
    Pair found;
    if constexpr (kLevel < 0) {
      HWY_UNROLL(2)
      for (int i = 0; i < kPanelVectors; ++i) {
        found.of[i] =
            _mm512_permutex2var_epi8(_mm512_load_si512(book), indexes.of[i], _mm512_load_si512(book + 64));
      }
    } else {
      const Pair low = search<kLevel - 1>(book, indexes, masks);
      const Pair high = search<kLevel - 1>(book + (128 << kLevel), indexes, masks);
      HWY_UNROLL(2)
      for (int i = 0; i < kPanelVectors; ++i) {
        const __mmask64 is_high = kLevel == 0 ? _mm512_movepi8_mask(indexes.of[i])
                                              : mask_at<__mmask64>(masks, (kLevel - 1) * kPanelVectors + i);
        found.of[i] = _mm512_mask_blend_epi8(is_high, low.of[i], high.of[i]);
      }
    }
    return found;
  }

  // The whole points at bytes 2 * half and 2 * half + 1 of each lane.
  static HWY_INLINE __m512i join(__m512i first, __m512i second, int half) {
    const Words lanes = hn::Mul(hn::Iota(kWords, 0), splat_word(4 * blocks::kEachByte));
    const Words places = hn::Add(lanes, splat_word(0x41014000 + 2 * half * blocks::kEachByte));
    return _mm512_permutex2var_epi8(first, places.raw, second);
  }

  // Moves each lane's fields 4 * step to 4 * step + 3 to the bottom of its bytes.
  template <int kBits>
  static HWY_INLINE __m512i spread(__m512i fields, int step) {
    const uint64_t places = 0x03020100 * kBits + 4 * kBits * step * blocks::kEachByte;
    return _mm512_maskz_multishift_epi64_epi8(
        ~0ULL, _mm512_set1_epi64(static_cast<int64_t>(places | (places + 32 * blocks::kEachByte) << 32)),
        fields);
  }

  static HWY_INLINE __m512i levels(__m512i codes, const std::byte* sign_masks, int step, int i) {
    const __m512i plus = _mm512_maskz_permutexvar_epi8(~0ULL, codes, _mm512_load_si512(kLevels[0].data()));
    if constexpr (kCoding.sign_values == 1) {
      return _mm512_mask_sub_epi8(plus, mask_at<__mmask64>(sign_masks, step * kPanelVectors + i),
                                  _mm512_setzero_si512(), plus);
    } else {
      const __m512i minus = _mm512_maskz_permutexvar_epi8(~0ULL, codes, _mm512_load_si512(kLevels[1].data()));
      return _mm512_mask_blend_epi32(mask_at<__mmask16>(sign_masks, step / 2 * kPanelVectors + i), plus,
                                     minus);
    }
  }
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
