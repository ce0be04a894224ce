// Highway compiles this file for AVX-512, AVX2 and the baseline, and picks one at the first call.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2 | HWY_NEON_WITHOUT_AES))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "media/filter_kernels.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "media/filter.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// sums + pairs[2i] * weights[0] + pairs[2i + 1] * weights[1]
template <typename Sums, typename Pairs>
HWY_INLINE Sums add_two_taps(Sums sums, Pairs pairs, const int16_t* weights) {
  const hn::DFromV<Sums> sum_tag;
  const hn::Repartition<int16_t, decltype(sum_tag)> pair_tag;
  int32_t both = 0;
  hwy::CopyBytes<sizeof(both)>(weights, &both);
  return hn::Add(sums, hn::WidenMulPairwiseAdd(sum_tag, hn::BitCast(pair_tag, pairs),
                                               hn::BitCast(pair_tag, hn::Set(sum_tag, both))));
}

// A vector holds the three sums of one output pixel.
void filter_row(const Filter& filter, const uint8_t* row, uint8_t* out) {
  constexpr hn::Full128<uint8_t> kBytes;
  constexpr hn::Full128<int16_t> kShorts;
  constexpr hn::Full128<int32_t> kSums;
  constexpr uint8_t kZero = 0x80;
  const auto to_pairs = hn::Dup128VecFromValues(kBytes, 0, kZero, 3, kZero, 1, kZero, 4, kZero, 2, kZero, 5,
                                                kZero, kZero, kZero, kZero, kZero);
  const auto to_rgb = hn::Dup128VecFromValues(kBytes, 0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
  const int num_outputs = filter.num_outputs;
  const ptrdiff_t num_taps = filter.num_taps;
  const int bits = filter.fraction_bits;
  const int* starts = filter.starts.data();
  const int16_t* weights = filter.weights.data();
  const auto half = hn::Set(kSums, 1 << (bits - 1));
  static_assert(Filter::kOutputsAtOnce == 4);
  for (int x = 0; x < num_outputs; x += 4, weights += 4 * num_taps) {
    hn::Vec<decltype(kSums)> sums[4] = {half, half, half, half};
    for (ptrdiff_t tap = 0; tap < num_taps; tap += 2) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) {
        const auto pixels = hn::LoadU(kBytes, row + 3 * (starts[x + i] + tap));
        sums[i] =
            add_two_taps(sums[i], hn::TableLookupBytesOr0(pixels, to_pairs), weights + i * num_taps + tap);
      }
    }
    const auto left =
        hn::OrderedDemote2To(kShorts, hn::ShiftRightSame(sums[0], bits), hn::ShiftRightSame(sums[1], bits));
    const auto right =
        hn::OrderedDemote2To(kShorts, hn::ShiftRightSame(sums[2], bits), hn::ShiftRightSame(sums[3], bits));
    hn::StoreU(hn::TableLookupBytes(hn::OrderedDemote2To(kBytes, left, right), to_rgb), kBytes, out + 3 * x);
  }
}

void mix_rows(const Filter& filter, int output, const uint8_t* const* rows, size_t row_bytes, uint8_t* out) {
  constexpr hn::ScalableTag<int32_t> kSums;
  constexpr hn::ScalableTag<int16_t> kShorts;
  constexpr hn::Rebind<uint8_t, hn::ScalableTag<int16_t>> kBytes;
  const int count = filter.counts[output];
  const int bits = filter.fraction_bits;
  const int16_t* weights = filter.weights_of(output);
  const auto half = hn::Set(kSums, 1 << (bits - 1));
  for (size_t i = 0; i < row_bytes; i += hn::Lanes(kBytes)) {
    auto even = half;
    auto odd = half;
    for (int tap = 0; tap < count; tap += 2) {
      const auto upper = hn::PromoteTo(kShorts, hn::LoadU(kBytes, rows[tap] + i));
      const auto lower = hn::PromoteTo(kShorts, hn::LoadU(kBytes, rows[tap + 1] + i));
      even = add_two_taps(even, hn::InterleaveEven(kShorts, upper, lower), weights + tap);
      odd = add_two_taps(odd, hn::InterleaveOdd(kShorts, upper, lower), weights + tap);
    }
    const auto levels = hn::InterleaveEven(kShorts, hn::BitCast(kShorts, hn::ShiftRightSame(even, bits)),
                                           hn::BitCast(kShorts, hn::ShiftRightSame(odd, bits)));
    hn::StoreU(hn::DemoteTo(kBytes, levels), kBytes, out + i);
  }
}

}  // namespace qwick::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qwick {

HWY_EXPORT(filter_row);
HWY_EXPORT(mix_rows);

void filter_row(const Filter& filter, const uint8_t* row, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(filter_row)(filter, row, out);
}

void mix_rows(const Filter& filter, int output, const uint8_t* const* rows, size_t row_bytes, uint8_t* out) {
  HWY_DYNAMIC_DISPATCH(mix_rows)(filter, output, rows, row_bytes, out);
}

}  // namespace qwick
#endif
