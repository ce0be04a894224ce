#include "backend/cpu/kernels/points.h"

#if QWICK_SEARCHES_CODEBOOKS

#include <mutex>
#include <vector>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

// The index of each squeezed point.
const uint16_t* point_indexes(WeightFormat format) {
  static std::once_flag made[kNumWeightFormats];
  static std::vector<uint16_t> tables[kNumWeightFormats];
  std::vector<uint16_t>& table = tables[static_cast<int>(format)];
  std::call_once(made[static_cast<int>(format)], [&] {
    table.resize(1 << 16);
    for (int i = 0; i < 1 << integer_layout(format).points.index_bits; ++i)
      table[squeezed_point(format, i)] = i;
  });
  return table.data();
}

template <typename Mask>
void append_mask(Mask mask, std::byte*& out) {
  std::memcpy(out, &mask, sizeof(mask));
  out += sizeof(mask);
}

}  // namespace

void pack_points(WeightFormat format, const RunBand& band, std::byte* out) {
  const PointCoding coding = integer_layout(format).points;
  const uint16_t* indexes = point_indexes(format);
  const bool has_octets = coding.point_values == 8;
  std::byte* masks = out + coding.index_words() * kPanelWordBytes;
  for (int word = 0; word < coding.index_words(); ++word) {
    uint8_t high_bytes[kPanelWordBytes];
    for (int byte = 0; byte < kPanelWordBytes; ++byte) {
      const int output = byte / 4;
      const int point = 4 * word + byte % 4;
      const uint16_t index =
          indexes[has_octets ? _pext_u32(band.codes[2 * point][output], 0x03030303) |
                                   _pext_u32(band.codes[2 * point + 1][output], 0x03030303) << 8
                             : _pext_u32(band.codes[point][output] & 0x07070707, 0x0f0f0f0f)];
      out[word * kPanelWordBytes + byte] = static_cast<std::byte>(index);
      high_bytes[byte] = index >> 8;
    }
    for (int bit = 0; bit < coding.index_bits - 8; ++bit) {
      for (int i = 0; i < kPanelVectors; ++i) {
        append_mask(
            _mm512_test_epi8_mask(load_words(high_bytes, i).raw, splat_word(blocks::kEachByte << bit).raw),
            masks);
      }
    }
  }

  const __m512i sign_bits = _mm512_set1_epi8(has_octets ? 4 : 8);
  for (int step = 0; step < kRunSteps; ++step) {
    for (int i = 0; i < kPanelVectors; ++i) {
      const __m512i codes = load_words(band.codes[step], i).raw;
      if (coding.sign_values == 1) {
        append_mask(_mm512_test_epi8_mask(codes, sign_bits), masks);
      } else if (step % 2 == 0) {
        append_mask(_mm512_test_epi32_mask(codes, sign_bits), masks);
      }
    }
  }
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
