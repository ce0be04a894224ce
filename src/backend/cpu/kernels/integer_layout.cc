#include "backend/cpu/kernels/integer_layout.h"

#include <cstring>

#include "backend/cpu/kernels/points.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

void pack_halves(const float* values, float factor, std::byte* out) {
  const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
  for (int i = 0; i < kPanelWidth; i += kLanes) {
    hn::StoreU(hn::DemoteTo(halves, hn::Mul(load(values + i), splat(factor))), halves,
               reinterpret_cast<hwy::float16_t*>(out) + i);
  }
}

void pack_units(const IntegerLayout& layout, const RunBand& band, std::byte* block) {
  if (layout.unit_kind == UnitKind::kHalf) {
    pack_halves(band.unit, static_cast<float>(layout.unit_factor), block);
    if (layout.has_offsets) pack_halves(band.offset_unit, 1, block + layout.offset_units_at());
    return;
  }
  for (int output = 0; output < kPanelWidth; ++output) {
    const auto bits = std::bit_cast<uint32_t>(band.unit[output]);
    if (layout.unit_kind == UnitKind::kExponent) block[output] = static_cast<std::byte>(bits >> 23);
    if (layout.unit_kind != UnitKind::kWithOffset) continue;
    // The offset is 128 or 8 less a zero point, which fits a signed byte only when negated.
    const uint32_t word = bits | (-band.offsets[0][output] & 0xff);
    std::memcpy(block + output * sizeof(word), &word, sizeof(word));
  }
}

// Adds a field at `position` of each output's series of bits, where all before it are written and none after.
void append_field(const int* values, const FieldCoding& coding, int position, std::byte* words) {
  if (coding.bits == 0) return;
  const int shift = position % 32;
  words += position / 32 * kPanelWordBytes;
  for (int i = 0; i < kPanelVectors; ++i) {
    const Words above_lowest = hn::Sub(load_words(values, i), splat_word(coding.lowest));
    const Words field = hn::ShiftRightSame(above_lowest, coding.step - 1);
    store_words(shift == 0 ? field : hn::Or(load_words(words, i), hn::ShiftLeftSame(field, shift)), words, i);
    if (shift + coding.bits > 32)
      store_words(hn::ShiftRightSame(field, 32 - shift), words + kPanelWordBytes, i);
  }
}

void pack_plane(const RunBand& band, int first_bit, int bits, std::byte* out) {
  const Words mask = splat_word(((1U << bits) - 1) * blocks::kEachByte);
  for (int i = 0; i < kPanelVectors; ++i) {
    for (int word = 0, step = 0; word < bits; ++word) {
      Words packed = splat_word(0);
      for (int shift = 0; shift < 8; shift += bits) {
        const Words part = hn::And(hn::ShiftRightSame(load_words(band.codes[step++], i), first_bit), mask);
        packed = hn::Or(packed, hn::ShiftLeftSame(part, shift));
      }
      store_words(packed, out + word * kPanelWordBytes, i);
    }
  }
}

void pack_codes([[maybe_unused]] WeightFormat format, const IntegerLayout& layout, const RunBand& band,
                std::byte* out) {
#if QWICK_SEARCHES_CODEBOOKS
  if (layout.points.index_bits > 0) return pack_points(format, band, out);
#endif
  const int low_bits = layout.low_plane_bits();
  pack_plane(band, 0, low_bits, out);
  pack_plane(band, low_bits, layout.code_bits - low_bits, out + low_bits * kPanelWordBytes);
}

}  // namespace

void pack_integers(WeightFormat format, const std::byte* rows, int columns, std::byte* panel) {
  const IntegerLayout layout = integer_layout(format);
  const size_t row_bytes = stored_bytes(format, columns);
  HWY_ALIGN RunBand band;
  for (int column = 0; column < columns; panel += layout.block_bytes()) {
    for (int run = 0; run < layout.block_runs(); ++run, column += kRunValues) {
      decode_band(format, rows, row_bytes, kPanelWidth, column, band);
      if (run == 0) pack_units(layout, band, panel);
      int position = run * layout.run_field_bits();
      for (int half = 0; half < layout.run_scales(); ++half, position += layout.scale.bits) {
        append_field(band.scales[half], layout.scale, position, panel + layout.fields_at());
      }
      for (int half = 0; half < layout.run_scales(); ++half, position += layout.offset.bits) {
        append_field(band.offsets[half], layout.offset, position, panel + layout.fields_at());
      }
      pack_codes(format, layout, band, panel + layout.codes_at(run));
    }
  }
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
