#pragma once

// The innermost kernels of every product, attention's included: some rows times one panel.

#include "backend/cpu/kernels/integer_layout.h"
#include "backend/cpu/kernels/operand.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// Products of many rows take this many columns at a time.
constexpr int kSliceColumns = 1024;
constexpr int kAmxSliceColumns = 512;  // of one panel, they fit the first-level cache

struct Panel {
  WeightFormat format = WeightFormat::kBf16;
  const std::byte* values = nullptr;
  const float* scales = nullptr;  // one for each kFp8Block columns, for block FP8
  bool has_byte_dot = true;       // see Extensions

  HWY_INLINE const std::byte* at(int column) const { return values + panel_bytes(format, column); }
};

// Memory to fetch ahead of its use: `stride` bytes of it for each cache line of the panel that is read.
struct Lookahead {
  const std::byte* address = nullptr;
  int stride = kCacheLineBytes;
  const std::byte* end = nullptr;  // from here, fetching goes on at `resume`
  const std::byte* resume = nullptr;

  // For a panel that comes from memory as it is used, and the one that follows it.
  static Lookahead streaming(const std::byte* values, const std::byte* end, const std::byte* next) {
    constexpr ptrdiff_t kDistance = 6144;
    return {values + std::min(kDistance, end - values), kCacheLineBytes, end, next};
  }

  // For panels that are in the cache while the tiles of `num_rows` rows pass by. The tile at `first_row`
  // fetches a share of the `bytes` at `next` that matches its share of the work.
  static Lookahead shared(const std::byte* next, size_t bytes, int first_row, int num_rows) {
    return {next + bytes * first_row / num_rows,
            ceil_div(kCacheLineBytes * std::min(num_rows - first_row, kTileRows), num_rows)};
  }

  // Fetches the next kSize bytes of a stream, to the first-level cache.
  template <int kSize>
  HWY_INLINE void fetch() {
    if (end != nullptr && address >= end) {
      address = resume;
      end = nullptr;
    }
    HWY_UNROLL(32)
    for (int i = 0; i < kSize; i += kCacheLineBytes) __builtin_prefetch(address + i);
    address += kSize;
  }
};

// Where a panel's results are to go. Those rows lie far apart, so the hardware does not foresee them.
struct RowLookahead {
  const float* row = nullptr;
  size_t stride = 0;
  int num_rows = 0;

  HWY_INLINE void fetch(int count) {
    for (; count > 0 && num_rows > 0; --count, --num_rows, row += stride) {
      for (int i = 0; i < kPanelWidth; i += kLineWords) prefetch(row + i);
    }
  }
};

struct TileProduct {
  int first_row = 0;  // of a tile or band
  int first_column = 0;
  int num_columns = 0;    // whole lines of the operand; whole blocks of scales, or part of one
  float* sums = nullptr;  // [rows, kPanelWidth]
  int sums_stride = 0;
  bool adds = false;  // to what `sums` holds
  Lookahead lookahead;
  RowLookahead results;
};

// For floating-point weights.
void multiply_tile(const Operand& in, const Panel& panel, const TileProduct& product);
// For integer weights. The lookahead must be a streaming one, and the rows of sums aligned as vectors are.
void multiply_band(const Operand& in, const Panel& panel, const TileProduct& product);
// Runs its multiplier alone, to measure the limit. Returns the number of operations.
double multiply_bytes_in_registers(bool has_byte_dot);

#if HWY_TARGET == HWY_AVX3_ZEN4
// Holds this thread's AMX tiles.
class AmxSession {
 public:
  AmxSession();
  ~AmxSession();
  AmxSession(const AmxSession&) = delete;
  AmxSession& operator=(const AmxSession&) = delete;

  // For BF16, FP8 and integer weights, and up to kAmxSliceColumns. It writes sums for a multiple of 32 rows,
  // and fetches as many weights as it uses from the lookahead's `resume`. It also fetches one share of the
  // rows' next slice.
  static void multiply(const Operand& in, const Panel& panel, const TileProduct& product, int num_rows,
                       int share, int num_shares);
};
#endif

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
