#include "quant/run_band.h"

#include "quant/codebooks.h"

namespace qwick {
namespace {

template <WeightFormat kFormat>
[[gnu::flatten]] void decode(const std::byte* rows, size_t row_bytes, int num_rows, unsigned column,
                             RunBand& band) {
  constexpr FormatInfo kInfo = format_info(kFormat);
  const auto* block =
      reinterpret_cast<const uint8_t*>(rows) + size_t{column} / kInfo.block_values * kInfo.block_bytes;
  const int index = static_cast<int>(column % kInfo.block_values / kRunValues);
  for (int row = 0; row < num_rows; ++row, block += row_bytes) {
    const IntegerRun run = decode_run(kFormat, block, index, kCodebooks);
    for (int i = 0; i < kRunValues / 4; ++i) band.codes[i][row] = run.codes[i];
    band.unit[row] = run.unit;
    band.offset_unit[row] = run.offset_unit;
    for (int half = 0; half < 2; ++half) {
      band.scales[half][row] = run.scales[half];
      band.offsets[half][row] = run.offsets[half];
    }
  }
}

}  // namespace

void decode_band(WeightFormat format, const std::byte* rows, size_t row_bytes, int num_rows, int column,
                 RunBand& band) {
  static constexpr auto kDecoders = for_integer_formats([]<WeightFormat kFormat> { return decode<kFormat>; });
  kDecoders[integer_index(format)](rows, row_bytes, num_rows, column, band);
}

}  // namespace qwick
