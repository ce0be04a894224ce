// Products on AMX, in BF16. Its int8 products would have to leave the tiles after each run, to be scaled.
// Weights in other formats are expanded a slice at a time.

#include "backend/cpu/kernels/integer_run.h"
#include "backend/cpu/kernels/tile.h"

#if HWY_TARGET == HWY_AVX3_ZEN4

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr int kAmxRows = 16;
constexpr int kRunBytes = kRunValues * kPanelWidth * sizeof(uint16_t);
static_assert(kPanelWidth == 32 && kBandRows % (2 * kAmxRows) == 0);

struct alignas(64) TileShapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

// As assembly, since the compiler's intrinsics do not say what memory they touch.
template <int kTile>
HWY_INLINE void load_tile(const void* values, ptrdiff_t stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(values), "r"(stride), "i"(kTile) : "memory");
}
// For values that should not drive others from the first-level cache.
template <int kTile>
HWY_INLINE void stream_tile(const void* values, ptrdiff_t stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(values), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
HWY_INLINE void store_tile(void* values, ptrdiff_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(values), "r"(stride), "i"(kTile) : "memory");
}
template <int kTile>
HWY_INLINE void begin_sums(const float* sums, ptrdiff_t stride, bool adds) {
  if (adds) return stream_tile<kTile>(sums, stride);
  asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
}
template <int kSums, int kRows, int kWeights>
HWY_INLINE void multiply_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kWeights));
}

// Each lane of the two as a pair of BF16, with ties rounded away from zero.
HWY_INLINE Words round_pairs(Floats first, Floats second) {
  const Words half = splat_word(0x8000);
  const __m512i upper_halves = _mm512_set4_epi32(0x0f0e, 0x0b0a, 0x0706, 0x0302);
  return {_mm512_mask_shuffle_epi8(hn::Add(hn::BitCast(kWords, second), half).raw, 0x3333333333333333,
                                   hn::Add(hn::BitCast(kWords, first), half).raw, upper_halves)};
}

void expand_integers(const Panel& panel, int column, std::byte* out) {
  DecodedRun run;
  unpack_run(panel.format, panel.values, column, run);
  const Words lanes = hn::Mul(hn::And(hn::Iota(kWords, 0), splat_word(3)), splat_word(4 << 8));
  for (int half = 0; half < 2; ++half) {
    for (int i = 0; i < kPanelVectors; ++i) {
      // Put into the second byte of 2^15 as an FP32, a byte adds itself to it.
      const Floats scale = run.scales[half][i];
      const Floats offset = hn::NegMulAdd(scale, splat(0x1p15F + 128), run.offsets[half][i]);
      HWY_UNROLL(4)
      for (int step = half * kRunSteps / 2; step < (half + 1) * kRunSteps / 2; ++step) {
        Floats weights[4];
        HWY_UNROLL(4)
        for (int byte = 0; byte < 4; ++byte) {
          const Words places = hn::Add(lanes, splat_word(byte << 8));
          const Words biased{_mm512_mask_shuffle_epi8(splat_word(0x47000000).raw, 0x2222222222222222,
                                                      run.steps[step][i].raw, places.raw)};
          weights[byte] = hn::MulAdd(hn::BitCast(kFloats, biased), scale, offset);
        }
        store_words(round_pairs(weights[0], weights[1]), out + 2 * step * kPanelWordBytes, i);
        store_words(round_pairs(weights[2], weights[3]), out + (2 * step + 1) * kPanelWordBytes, i);
      }
    }
  }
}

void expand_fp8(const Panel& panel, int column, std::byte* out) {
  const auto* values = reinterpret_cast<const uint8_t*>(panel.at(column));
  const Floats scale = splat(panel.scales != nullptr ? panel.scales[column / kFp8Block] : 1);
  for (int pair = 0; pair < kRunValues / 2; ++pair) {
    Step step;
    Fp8Format::decode(values + 2 * pair * kPanelWidth, step);
    for (int i = 0; i < kPanelVectors; ++i) {
      const Words bits = hn::BitCast(kWords, step[i]);
      const Floats first = hn::BitCast(kFloats, hn::ShiftLeft<16>(bits));
      const Floats second = hn::BitCast(kFloats, hn::And(bits, splat_word(0xffff0000)));
      store_words(round_pairs(hn::Mul(first, scale), hn::Mul(second, scale)), out + pair * kPanelWordBytes,
                  i);
    }
  }
}

}  // namespace

AmxSession::AmxSession() {
  static constexpr TileShapes kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

AmxSession::~AmxSession() { asm volatile("tilerelease"); }

// Tiles 0 to 3 are the sums of 32 rows, 4 and 5 the rows, and 6 and 7 the weights.
void AmxSession::multiply(const Operand& in, const Panel& panel, const TileProduct& product, int num_rows,
                          int share, int num_shares) {
  const int num_runs = product.num_columns / kRunValues;
  HWY_ALIGN std::byte expanded[kAmxSliceColumns / kRunValues * kRunBytes];
  const std::byte* weights = panel.format == WeightFormat::kBf16 ? panel.at(product.first_column) : expanded;
  for (int run = 0; run < num_runs && weights == expanded; ++run) {
    (is_integer(panel.format) ? expand_integers : expand_fp8)(panel, product.first_column + run * kRunValues,
                                                              expanded + run * kRunBytes);
  }

  const std::byte* ahead = product.lookahead.resume;
  const size_t ahead_lines = ceil_div<size_t>(panel_bytes(panel.format, product.num_columns),
                                              kCacheLineBytes * num_runs * ceil_div(num_rows, 2 * kAmxRows));
  RowLookahead results = product.results;
  const ptrdiff_t stride = product.sums_stride * sizeof(float);
  for (int done = 0; done < num_rows; done += 2 * kAmxRows) {
    const int row = product.first_row + done;
    float* upper = product.sums + done * product.sums_stride;
    float* lower = upper + kAmxRows * product.sums_stride;
    begin_sums<0>(upper, stride, product.adds);
    begin_sums<1>(upper + kLanes, stride, product.adds);
    begin_sums<2>(lower, stride, product.adds);
    begin_sums<3>(lower + kLanes, stride, product.adds);
    const ByteLine* lines = in.byte_line(row, product.first_column);
    const int run_lines = in.band_rows(row - row % kBandRows);
    const int next_column = (product.first_column + product.num_columns) % in.columns();
    const ptrdiff_t to_next_slice = in.byte_line(row, next_column) - lines;
    for (int run = 0; run < num_runs; ++run, lines += run_lines) {
      stream_tile<4>(lines, kCacheLineBytes);
      load_tile<6>(weights + run * kRunBytes, kPanelWordBytes);
      multiply_tiles<0, 4, 6>();
      load_tile<7>(weights + run * kRunBytes + kCacheLineBytes, kPanelWordBytes);
      multiply_tiles<1, 4, 7>();
      stream_tile<5>(lines + kAmxRows, kCacheLineBytes);
      multiply_tiles<2, 5, 6>();
      multiply_tiles<3, 5, 7>();
      for (size_t i = 0; i < ahead_lines; ++i, ahead += kCacheLineBytes) prefetch(ahead);
      for (int i = share; i < 2 * kAmxRows; i += num_shares) prefetch(lines + to_next_slice + i);
      results.fetch(2);
    }
    store_tile<0>(upper, stride);
    store_tile<1>(upper + kLanes, stride);
    store_tile<2>(lower, stride);
    store_tile<3>(lower + kLanes, stride);
  }
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
