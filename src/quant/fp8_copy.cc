#include "quant/fp8_copy.h"

#include <algorithm>

#include "base/host_limits.h"
#include "base/thread_pool.h"

namespace qwick {
namespace {

StoredRows shape_as_fp8(const StoredRows& source) {
  return {.format = WeightFormat::kFp8Block,
          .rows = source.rows,
          .columns = source.columns,
          .random = source.random};
}

// One block, whose rows are `stride` values apart. Returns its scale.
template <float (*kWiden)(uint16_t)>
float round_block(const uint16_t* in, int stride, uint8_t* out) {
  uint16_t largest = 0;  // without their signs, the bits sort as the values do
  for (int row = 0; row < kFp8Block; ++row) {
    for (int i = 0; i < kFp8Block; ++i) largest = std::max<uint16_t>(largest, in[row * stride + i] & 0x7fff);
  }
  const float scale = std::max(kWiden(largest), 1e-20F) / kFp8Max;
  const float inverse = 1 / scale;
  for (int row = 0; row < kFp8Block; ++row) {
    for (int i = 0; i < kFp8Block; ++i)
      out[row * stride + i] = float_to_fp8(kWiden(in[row * stride + i]) * inverse);
  }
  return scale;
}

}  // namespace

size_t Fp8Copy::bytes(const StoredMatrix& source) {
  const StoredRows& part = source.parts.front();
  const bool is_possible = source.parts.size() == 1 && value_bytes(part.format) == 2 &&
                           part.rows % kFp8Block == 0 && part.columns % kFp8Block == 0;
  return is_possible ? shape_as_fp8(part).bytes() : 0;
}

Fp8Copy::Fp8Copy(const StoredMatrix& source) : rows_(shape_as_fp8(source.parts.front())) {
  if (rows_.random) return;
  const StoredRows& part = source.parts.front();
  const size_t band_values = static_cast<size_t>(kFp8Block) * part.columns;
  const int blocks_a_band = part.columns / kFp8Block;
  values_ = std::make_unique_for_overwrite<uint8_t[]>(static_cast<size_t>(part.rows) * part.columns);
  scales_.resize(rows_.num_scales());
  rows_.values = reinterpret_cast<const std::byte*>(values_.get());
  rows_.scales = reinterpret_cast<const std::byte*>(scales_.data());

  const auto round =
      part.format == WeightFormat::kBf16 ? round_block<bf16_to_float> : round_block<f16_to_float>;
  ThreadPool threads(usable_cores());
  std::vector<uint16_t> bands(threads.num_threads() * band_values);
  threads.for_each_in_runs(part.rows / kFp8Block, [&](int band, int thread) {
    uint16_t* in = bands.data() + thread * band_values;
    part.copy_values(band * kFp8Block, kFp8Block, reinterpret_cast<std::byte*>(in));
    for (int block = 0; block < blocks_a_band; ++block) {
      scales_[band * blocks_a_band + block] =
          round(in + block * kFp8Block, part.columns, values_.get() + band * band_values + block * kFp8Block);
    }
  });
}

}  // namespace qwick
