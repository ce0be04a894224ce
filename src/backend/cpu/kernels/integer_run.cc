#include "backend/cpu/kernels/integer_run.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

template <WeightFormat kFormat>
void unpack(const std::byte* panel, unsigned column, DecodedRun& run) {
  constexpr ByteCoding kCoding = wide_coding(kFormat, false);
  constexpr IntegerLayout kLayout = integer_layout(kFormat);
  RunDecoder<kFormat, kCoding>::decode(panel + size_t{column} / kLayout.block_values * kLayout.block_bytes(),
                                       static_cast<int>(column % kLayout.block_values / kRunValues), run);
  for (int i = 0; i < kPanelVectors; ++i) {
    if constexpr (kCoding.zero == 0) {
      for (auto& step : run.steps) step[i] = hn::Or(step[i], splat_word(0x80 * blocks::kEachByte));
    }
    if constexpr (kLayout.run_scales() == 1) {
      run.scales[1][i] = run.scales[0][i];
      run.offsets[1][i] = run.offsets[0][i];
    }
  }
}

}  // namespace

void unpack_run(WeightFormat format, const std::byte* panel, int column, DecodedRun& run) {
  static constexpr auto kUnpackers =
      for_integer_formats([]<WeightFormat kFormat> { return unpack<kFormat>; });
  kUnpackers[integer_index(format)](panel, column, run);
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
