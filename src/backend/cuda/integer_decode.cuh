#pragma once

// A warp turns a packed block in shared memory into the tensor cores' BF16 operand.
//
// Any byte, read as a BF16, is that integer times 2^-133. So a pair of codes becomes a pair of weights with
// one multiply-add, whose factor has room for the 2^133 because weights come out divided by kRebias.

#include "backend/cuda/integer_layout.h"
#include "backend/cuda/mma.cuh"

namespace qwick::cuda::packed {

constexpr float kRebias = 0x1p32F;

template <WeightFormat kFormat>
using Format = std::integral_constant<WeightFormat, kFormat>;

// 16 rows by kStepColumns, as four operands.
using StepWeights = uint4[kStepColumns / 16];

// For each half of a run, pair of rows and step: each quarter's factor and addend, in BF16.
struct BlockScales {
  uint4 quarters[2][kLanes];

  __device__ static int place(int lane, int step) { return (lane & ~3) + (step ^ lane / 8); }
};

// This lane's record.
template <int kBits>
class Record {
 public:
  __device__ Record(const char* records, int lane) { load<0>(records, lane); }

  __device__ uint32_t from(int first) const {
    return __funnelshift_r(words_[first / 32], words_[first / 32 + 1], first % 32);
  }
  __device__ uint32_t field(int first, int bits) const {
    return (first % 32 + bits > 32 ? from(first) : words_[first / 32] >> first % 32) & ((1U << bits) - 1);
  }
  // The same bits of each byte of a word, moved to bit `to` of it.
  __device__ uint32_t bytes(int first, int bits, int to) const {
    const int shift = first % 32 - to;
    const uint32_t word = words_[first / 32];
    return (shift >= 0 ? word >> shift : word << -shift) & (((1U << bits) - 1) << to) * blocks::kEachByte;
  }

 private:
  template <int kFirst>
  __device__ void load(const char* records, unsigned lane) {
    if constexpr (kFirst < kBits) {
      constexpr int kSlice = slice_bits(kBits - kFirst);
      const char* at = records + kLanes * kFirst / 8 + lane * kSlice / 8;
      uint32_t* words = words_ + kFirst / 32;
      if constexpr (kSlice >= 32) {
        using Slice =
            std::conditional_t<kSlice == 128, uint4, std::conditional_t<kSlice == 64, uint2, uint32_t>>;
        const Slice slice = load_as<Slice>(at);
        memcpy(words, &slice, sizeof(slice));
      } else if constexpr (kSlice >= 8) {
        *words |= uint32_t{load_as<std::conditional_t<kSlice == 16, uint16_t, uint8_t>>(at)} << kFirst % 32;
      } else {
        *words |= (load_as<uint8_t>(at) >> (lane % 2 * 4) & 15U) << kFirst % 32;
      }
      load<kFirst + kSlice>(records, lane);
    }
  }

  uint32_t words_[kBits / 32 + 2] = {};
};

// The units of rows 2 g and 2 g + 1, for a run of this lane's step.
template <WeightFormat kFormat>
__device__ uint2 load_units(const char* block, int lane, int run) {
  constexpr Layout kLayout = layout_of(kFormat);
  const unsigned group = (2U * lane + run) / (kLayout.unit_columns / kRunValues);
  if constexpr (kLayout.unit_bits() == 32) return load_as<uint2>(block + 8 * group);
  if constexpr (kLayout.unit_bits() == 0) return {};
  const uint32_t both =
      kLayout.unit_bits() == 16 ? load_as<uint32_t>(block + 4 * group) : load_as<uint16_t>(block + 2 * group);
  return {both, both >> (kLayout.unit_bits() % 32)};
}

// Plain nibbles are used where they lie, so those of odd rows are 16 times too large.
constexpr bool has_plain_nibbles(const Layout& layout) {
  return layout.traits.code_bits == 4 && !layout.traits.has_table;
}

// A weight is (byte - zero * byte_size) * factor + minimum.
template <WeightFormat kFormat>
struct Scale {
  static constexpr bool kHasMinimum = layout_of(kFormat).unit == Unit::kHalves;

  float factor;
  float minimum;
  float zero;
  float byte_size;

  // The factor and the addend, for weights divided by kRebias. The factor must have been found times
  // 2^133 / kRebias, and the minimum divided by kRebias.
  __device__ uint32_t narrow() const {
    const float rounded = unpack_bf16(pack_bf16(0, factor)).y;
    const float to_addend = 0x1p-133F * byte_size;
    // The addend takes up what rounding the factor does to the middle code.
    constexpr IntegerTraits kTraits = integer_traits(kFormat);
    constexpr float kMiddle = ((1 << kTraits.code_bits) - 1) / 2.F;
    if (kHasMinimum) return pack_bf16(factor, fmaf(factor - rounded, kMiddle * to_addend, minimum));
    if (kTraits.has_offsets || kFormat == WeightFormat::kIq1S)
      return pack_bf16(factor, rounded * -to_addend * zero);
    return pack_bf16(factor, factor * (-to_addend * zero));
  }
};

// Calls use(half, quarter, Scale) for this lane's step, with factors and minima times these powers of two.
template <WeightFormat kFormat, typename Use>
__device__ void find_scales(int lane, const char* block, float factor_times, float minimum_times, Use use) {
  constexpr Layout kLayout = layout_of(kFormat);
  const Record<kLayout.scale_record_bits()> record(block + kLayout.units_bytes(), lane);
  const uint2 first_units = load_units<kFormat>(block, lane, 0);
  const uint2 second_units =
      kLayout.unit_columns == kRunValues ? load_units<kFormat>(block, lane, 1) : first_units;
  const uint32_t units[4] = {first_units.x, first_units.y, second_units.x, second_units.y};
#pragma unroll
  for (int i = 0; i < 4 * kLayout.run_scales(); ++i) {
    const uint32_t bits = units[i % 4];
    const float2 halves = __half22float2(reinterpret_cast<const __half2&>(bits));
    const float unit = kLayout.unit == Unit::kExponent ? __uint_as_float((bits & 0xff) << 23)
                       : kLayout.unit == Unit::kGroup  ? __uint_as_float(bits & ~0xffU)
                                                       : halves.x;
    const int at = kLayout.scale_at(i % 4, i / 4);
    const int scale =
        kLayout.least_scale + kLayout.scale_step * static_cast<int>(record.field(at, kLayout.scale_bits));
    const int offset =
        kLayout.offset_bits > 0 ? record.field(at + kLayout.scale_bits, kLayout.offset_bits) : 1;
    const int zero = kLayout.unit == Unit::kGroup     ? bits & 0xff
                     : kFormat == WeightFormat::kIq1S ? 7 + 2 * offset
                     : kLayout.traits.has_table       ? 128
                                                      : kLayout.traits.zero;
    const float byte_size = has_plain_nibbles(kLayout) && i % 2 == 1 ? 16 : 1;
    use(i / 4, i % 4,
        Scale<kFormat>{unit * (factor_times / kLayout.unit_divisor / byte_size) * static_cast<float>(scale),
                       halves.y * minimum_times * static_cast<float>(offset), static_cast<float>(zero),
                       byte_size});
  }
}

// Before the blocks' first step. Only their headers need be there.
template <WeightFormat kFormat, int kCount>
__device__ void decode_scales(Format<kFormat>, int lane, const char* const (&blocks)[kCount],
                              BlockScales* out) {
  if (has_row_scales(kFormat)) return;
  constexpr int kHalves = layout_of(kFormat).run_scales();
  uint32_t words[kCount * kHalves][4];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    find_scales<kFormat>(lane, blocks[i], 0x1p133 / kRebias, 1 / kRebias,
                         [&](int half, int quarter, Scale<kFormat> scale) {
                           words[i * kHalves + half][quarter] = scale.narrow();
                         });
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kCount * kHalves; ++i) {
    out[i / kHalves].quarters[i % kHalves][BlockScales::place(lane, lane % 4)] = {words[i][0], words[i][1],
                                                                                  words[i][2], words[i][3]};
  }
  __syncwarp();
}

// Eight codes that this lane multiplies, from the points that the four lanes of its rows look up.
template <WeightFormat kFormat, int kBits>
__device__ uint32_t look_up_points(const Record<kBits>& record, int lane, int quarter,
                                   const uint32_t* points) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr Codebook kBook = kLayout.codebook;
  uint32_t codes = 0;
#pragma unroll
  for (int point = 0; point < kBook.octet_points(); ++point) {
    codes += points[kBook.first_point + record.field(kLayout.index_at(quarter, point), kBook.index_bits)]
             << (16 * point);
  }
  uint32_t signs = kBook.octet_signs == 8 ? record.from(0) : record.field(0, 4 * kBook.octet_signs % 32);
  if constexpr (kBook.octet_signs == 1) signs *= 0x11111111U;
  if constexpr (kBook.octet_signs == 7) {
    uint32_t parity = signs ^ signs << 16;
    parity ^= parity << 8;
    signs |= (parity ^ parity << 4) & 0xf0000000U;
  }
  const int shift = kBook.code_bits() - quarter;
  codes |= (shift >= 0 ? signs << shift : signs >> -shift) & 0x11111111U << kBook.code_bits();

  // A transposition of four by four bytes.
  codes = __byte_perm(codes, __shfl_xor_sync(kAllLanes, codes, 2), (lane & 2) == 0 ? 0x5410 : 0x3276);
  return __byte_perm(codes, __shfl_xor_sync(kAllLanes, codes, 1), (lane & 1) == 0 ? 0x6240 : 0x3715);
}

// Each of the low four nibbles picks a byte of the table, or its sign if the nibble's top bit is set.
__device__ inline uint32_t pick_bytes(uint64_t table, uint32_t nibbles) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;"
      : "=r"(bytes)
      : "r"(static_cast<uint32_t>(table)), "r"(static_cast<uint32_t>(table >> 32)), "r"(nibbles));
  return bytes;
}

// The levels of eight codes, times `sign`, plus `bias`.
constexpr uint64_t level_table(WeightFormat format, int first_code, int sign, int bias) {
  uint64_t table = 0;
  for (int i = 0; i < 8; ++i)
    table |= uint64_t{static_cast<uint8_t>(sign * level(format, first_code + i) + bias)} << 8 * i;
  return table;
}

// Four codes' levels, plus 128. IQ1_S leaves its shift to the addend.
template <WeightFormat kFormat>
__device__ uint32_t look_up_levels(uint32_t nibbles, uint32_t flipped_nibbles) {
  if constexpr (integer_traits(kFormat).code_bits == 3) {
    constexpr uint64_t kTable = level_table(kFormat, 0, 1, kFormat == WeightFormat::kIq1S ? 7 : 128);
    return pick_bytes(kTable, nibbles);
  } else {
    // Each half of the levels has one sign, and a table of magnitudes gives 0 for the other half's codes.
    constexpr int kSign = level(kFormat, 1) > 0 ? 1 : -1;
    constexpr uint64_t kLow = level_table(kFormat, 0, kSign, 0);
    constexpr uint64_t kHigh = level_table(kFormat, 8, -kSign, 0);
    const uint32_t difference = pick_bytes(kLow, nibbles) - pick_bytes(kHigh, flipped_nibbles);
    return kSign > 0 ? 0x80808080U + difference : 0x80808080U - difference;
  }
}

// The lane's two pairs of one half of a quarter.
template <WeightFormat kFormat, int kBits>
__device__ uint2 decode_pairs(const Record<kBits>& record, uint32_t nibbles, int quarter, int half) {
  constexpr Layout kLayout = layout_of(kFormat);
  constexpr int kLow = kLayout.low_bits();
  constexpr int kHigh = kLayout.traits.code_bits - kLow;
  const int first = kLayout.code_at(kLow, quarter, 4 * half);
  if constexpr (has_plain_nibbles(kLayout)) {
    const uint32_t word = record.from(first / 32 * 32);
    const uint32_t mask = 0x000f000fU << first % 32;
    return {word & mask, word >> 8 & mask};
  }
  uint32_t bytes = 0;
  if constexpr (kLayout.traits.has_table) {
    bytes = look_up_levels<kFormat>(nibbles >> 16 * half, nibbles >> 16 * half ^ 0x8888);
  } else {
    bytes = record.bytes(first, kLow, 0);
    if constexpr (kHigh > 0)
      bytes |= record.bytes(32 * kLow + kLayout.code_at(kHigh, quarter, 4 * half), kHigh, kLow);
  }
  if constexpr (kFormat == WeightFormat::kFp8Row) return widen_fp8(bytes);
  return {__byte_perm(bytes, 0, 0x4140), __byte_perm(bytes, 0, 0x4342)};
}

__device__ inline uint32_t scale_pair(uint32_t pair, uint32_t factor_and_addend) {
  const auto both = reinterpret_cast<const __nv_bfloat162&>(factor_and_addend);
  const __nv_bfloat162 weights =
      __hfma2(reinterpret_cast<const __nv_bfloat162&>(pair), __low2bfloat162(both), __high2bfloat162(both));
  return reinterpret_cast<const uint32_t&>(weights);
}

// A step's bytes, unscaled. `points` are the codebooks.
template <WeightFormat kFormat>
__device__ void decode_bytes(int lane, const char* codes, const uint32_t* points, StepWeights& out) {
  constexpr Layout kLayout = layout_of(kFormat);
  const Record<kLayout.code_record_bits()> record(codes, lane);
#pragma unroll
  for (int quarter = 0; quarter < 4; ++quarter) {
    uint32_t nibbles = 0;
    if constexpr (kLayout.has_codebook()) {
      nibbles = look_up_points<kFormat>(record, lane, quarter, points);
    } else if constexpr (kLayout.traits.has_table) {
      nibbles = record.from(32 * quarter);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint2 pairs = decode_pairs<kFormat>(record, nibbles, quarter, half);
      uint4& operand = out[quarter / 2 * 2 + half];
      (quarter % 2 == 0 ? operand.x : operand.y) = pairs.x;
      (quarter % 2 == 0 ? operand.z : operand.w) = pairs.y;
    }
  }
}

// `codes` are those of step `step`. Row scales are left to the caller.
template <WeightFormat kFormat>
__device__ void decode_step(Format<kFormat>, int lane, const char* codes, int step, const BlockScales& scales,
                            const uint32_t* points, StepWeights& out) {
  constexpr int kHalves = layout_of(kFormat).run_scales();
  constexpr uint32_t kFixed = kFormat == WeightFormat::kFp8Row
                                  ? float_to_bf16(kFp8Rebias / kRebias)
                                  : float_to_bf16(0x1p133 / kRebias) | uint32_t{float_to_bf16(-128 / kRebias)}
                                                                           << 16;
  decode_bytes<kFormat>(lane, codes, points, out);
#pragma unroll
  for (int k = 0; k < kStepColumns / 16; ++k) {
    const uint4 four = has_row_scales(kFormat) ? uint4{kFixed, kFixed, kFixed, kFixed}
                                               : scales.quarters[k % kHalves][BlockScales::place(lane, step)];
    const uint32_t even = k < 2 ? four.x : four.z;
    const uint32_t odd = k < 2 ? four.y : four.w;
    out[k] = {scale_pair(out[k].x, even), scale_pair(out[k].y, odd), scale_pair(out[k].z, even),
              scale_pair(out[k].w, odd)};
  }
}

// Calls use(Format<format>(), lane) for a packed format.
template <typename Use>
__device__ __forceinline__ void with_format(WeightFormat format, int lane, Use use) {
  asm volatile("" : "+r"(lane));  // or the compiler keeps every format's addresses in registers
  __builtin_assume(lane >= 0 && lane < kLanes);
  constexpr int kFirst = static_cast<int>(WeightFormat::kFp8Row);
  static_assert(kNumWeightFormats - kFirst == 26);
#define QWICK_CASE(i) \
  case i:             \
    return use(Format<static_cast<WeightFormat>(kFirst + i)>(), lane)
#define QWICK_CASES(i) \
  QWICK_CASE(i);       \
  QWICK_CASE(i + 1);   \
  QWICK_CASE(i + 2);   \
  QWICK_CASE(i + 3);   \
  QWICK_CASE(i + 4)
  switch (static_cast<int>(format) - kFirst) {
    QWICK_CASES(0);
    QWICK_CASES(5);
    QWICK_CASES(10);
    QWICK_CASES(15);
    QWICK_CASES(20);
    QWICK_CASE(25);
    default: __builtin_unreachable();
  }
#undef QWICK_CASES
#undef QWICK_CASE
}

}  // namespace qwick::cuda::packed
