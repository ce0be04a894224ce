#pragma once

// How a block of each integer format decodes. All of it is constexpr over raw bytes, which need not be
// aligned, so GPU kernels can call it too.

#include "quant/weight_format.h"

namespace qwick {

constexpr int kRunValues = 32;

// 32 consecutive weights. With h = i / 16, weight i is
//   unit * scales[h] * level(format, code(i)) + offset_unit * offsets[h].
// The two units are the same throughout a block.
struct IntegerRun {
  uint32_t codes[kRunValues / 4] = {};  // a byte each, lowest first
  float unit = 1;
  int scales[2] = {1, 1};
  float offset_unit = 0;
  int offsets[2] = {0, 0};

  constexpr int code(int i) const { return static_cast<int>(codes[i / 4] >> (i % 4 * 8) & 0xff); }
};

// What the runs of a format may hold.
struct IntegerTraits {
  int code_bits = 8;
  int zero = 0;           // a code's level is code - zero, unless has_table
  int scale_values = 32;  // consecutive weights that share a scale and an offset
  bool has_offsets = false;
  bool has_table = false;
};

constexpr IntegerTraits integer_traits(WeightFormat format) {
  switch (format) {
    case WeightFormat::kInt4Group32: return {4, 8, 32, true};
    case WeightFormat::kInt4Group128: return {4, 8, 128, true};
    case WeightFormat::kInt8Group32: return {8, 128, 32, true};
    case WeightFormat::kInt8Group128: return {8, 128, 128, true};
    case WeightFormat::kQ40: return {4, 8};
    case WeightFormat::kQ41:
    case WeightFormat::kQ4K: return {4, 0, 32, true};
    case WeightFormat::kQ50: return {5, 16};
    case WeightFormat::kQ51:
    case WeightFormat::kQ5K: return {5, 0, 32, true};
    case WeightFormat::kQ2K: return {2, 0, 16, true};
    case WeightFormat::kQ3K: return {3, 4, 16};
    case WeightFormat::kQ6K: return {6, 32, 16};
    case WeightFormat::kIq1S:
    case WeightFormat::kIq2Xxs: return {3, 0, 32, false, true};
    case WeightFormat::kIq1M:
    case WeightFormat::kIq2Xs:
    case WeightFormat::kIq2S: return {3, 0, 16, false, true};
    case WeightFormat::kIq3Xxs:
    case WeightFormat::kIq3S:
    case WeightFormat::kIq4Nl:
    case WeightFormat::kIq4Xs:
    case WeightFormat::kMxfp4: return {4, 0, 32, false, true};
    default: return {8, 128};
  }
}

// The signed byte that a code stands for.
constexpr int level(WeightFormat format, int code) {
  const auto byte = [](uint64_t table, int index) { return static_cast<int8_t>(table >> (index * 8)); };
  const auto with_sign = [code](int magnitude, int sign_bit) {
    return (code & sign_bit) != 0 ? -magnitude : magnitude;
  };
  switch (format) {
    case WeightFormat::kIq1S:  // -1, 0 or 1, shifted by an eighth either way
    case WeightFormat::kIq1M: return 8 * ((code & 3) - 1) + with_sign(1, 4);
    case WeightFormat::kIq2Xxs:
    case WeightFormat::kIq2Xs:
    case WeightFormat::kIq2S: return with_sign(byte(0x2b1908, code & 3), 4);
    case WeightFormat::kIq3Xxs: return with_sign(byte(0x3e342c241c140c04, code & 7), 8);
    case WeightFormat::kIq3S: return with_sign(2 * (code & 7) + 1, 8);
    case WeightFormat::kIq4Nl:
    case WeightFormat::kIq4Xs: return byte(code < 8 ? 0xf6eaddcfbfad9881 : 0x7159453526190d01, code & 7);
    case WeightFormat::kMxfp4: return with_sign(byte(0x0c08060403020100, code & 7), 8);  // E2M1, doubled
    default: return code - integer_traits(format).zero;
  }
}

// The points that the IQ1, IQ2 and IQ3 formats choose from: eight or four codes a point, a byte each, lowest
// first. "quant/codebooks.h", which the build generates, defines kCodebooks.
struct Codebooks {
  uint64_t iq1[2048];
  uint64_t iq2_xxs[256];
  uint64_t iq2_xs[512];
  uint64_t iq2_s[1024];
  uint32_t iq3_xxs[256];
  uint32_t iq3_s[512];
};

namespace blocks {

constexpr uint32_t kEachByte = 0x01010101;

constexpr uint32_t u16(const uint8_t* at) { return at[0] | uint32_t{at[1]} << 8; }
constexpr uint32_t u32(const uint8_t* at) {
  return at[0] | uint32_t{at[1]} << 8 | uint32_t{at[2]} << 16 | uint32_t{at[3]} << 24;
}
constexpr float half(const uint8_t* at) { return f16_to_float(u16(at)); }
constexpr int field(uint32_t word, int shift, int bits) {
  return static_cast<int>(word >> shift & ((1U << bits) - 1));
}

// The same field of each of four bytes.
constexpr uint32_t fields(const uint8_t* at, int shift, int bits) {
  return u32(at) >> shift & ((1U << bits) - 1) * kEachByte;
}

// Four bits, one to each byte.
constexpr uint32_t spread(uint32_t bits) { return (bits & 15) * 0x00204081 & kEachByte; }

// Seven signs, and an eighth that makes the count of minuses even.
constexpr uint32_t with_parity(uint32_t signs) {
  signs &= 127;
  return signs | (0x6996U >> ((signs ^ signs >> 4) & 15) & 1) << 7;
}

constexpr void set_scale(IntegerRun& run, int scale) { run.scales[0] = run.scales[1] = scale; }

constexpr void set_offset(IntegerRun& run, float unit, int offset) {
  run.offset_unit = unit;
  run.offsets[0] = run.offsets[1] = offset;
}

// Sixteen bytes, whose low nibbles come first.
constexpr IntegerRun nibbles(const uint8_t* at, float unit) {
  IntegerRun run{.unit = unit};
  for (int i = 0; i < 8; ++i) run.codes[i] = fields(at + i % 4 * 4, i / 4 * 4, 4);
  return run;
}

// A word of fifth bits, then the nibbles.
constexpr IntegerRun five_bits(const uint8_t* at, float unit) {
  IntegerRun run = nibbles(at + 4, unit);
  for (int i = 0; i < 8; ++i) run.codes[i] |= spread(u32(at) >> (4 * i)) << 4;
  return run;
}

constexpr IntegerRun bytes(const uint8_t* at, float unit, uint32_t flipped) {
  IntegerRun run{.unit = unit};
  for (int i = 0; i < 8; ++i) run.codes[i] = u32(at + 4 * i) ^ flipped * kEachByte;
  return run;
}

constexpr IntegerRun with_minimum(IntegerRun run, const uint8_t* at) {
  set_offset(run, half(at), 1);
  return run;
}

// The first word is an FP32 scale whose lowest byte is the zero point instead.
constexpr IntegerRun group(const uint8_t* block, int index, int bits) {
  const auto unit = std::bit_cast<float>(u32(block) & ~0xffU);
  const uint8_t* codes = block + 4 + index * 4 * bits;
  IntegerRun run = bits == 4 ? nibbles(codes, unit) : bytes(codes, unit, 0);
  set_offset(run, unit, (1 << (bits - 1)) - block[0]);
  return run;
}

constexpr IntegerRun q2_k(const uint8_t* block, int index) {
  IntegerRun run{.unit = half(block + 80), .offset_unit = -half(block + 82)};
  for (int i = 0; i < 8; ++i) run.codes[i] = fields(block + 16 + index / 4 * 32 + 4 * i, index % 4 * 2, 2);
  for (int h = 0; h < 2; ++h) {
    run.scales[h] = block[2 * index + h] & 15;
    run.offsets[h] = block[2 * index + h] >> 4;
  }
  return run;
}

constexpr IntegerRun q3_k(const uint8_t* block, int index) {
  IntegerRun run{.unit = half(block + 108)};
  for (int i = 0; i < 8; ++i) {
    run.codes[i] =
        fields(block + 32 + index / 4 * 32 + 4 * i, index % 4 * 2, 2) | fields(block + 4 * i, index, 1) << 2;
  }
  for (int h = 0; h < 2; ++h) {
    const int n = 2 * index + h;
    run.scales[h] =
        field(block[96 + n % 8], n / 8 * 4, 4) + 16 * field(block[104 + n % 4], n / 4 * 2, 2) - 32;
  }
  return run;
}

// Q4_K, and Q5_K with its plane of fifth bits.
constexpr IntegerRun q45_k(const uint8_t* block, int index, bool has_fifth_bits) {
  IntegerRun run{.unit = half(block)};
  const uint8_t* low = block + (has_fifth_bits ? 48 : 16) + index / 2 * 32;
  for (int i = 0; i < 8; ++i) {
    run.codes[i] = fields(low + 4 * i, index % 2 * 4, 4);
    if (has_fifth_bits) run.codes[i] |= fields(block + 16 + 4 * i, index, 1) << 4;
  }
  const uint8_t* six_bits = block + 4 + index % 4;
  set_scale(run, index < 4 ? six_bits[0] & 63 : (six_bits[8] & 15) | (six_bits[0] >> 6) << 4);
  set_offset(run, -half(block + 2),
             index < 4 ? six_bits[4] & 63 : six_bits[8] >> 4 | (six_bits[4] >> 6) << 4);
  return run;
}

constexpr IntegerRun q6_k(const uint8_t* block, int index) {
  IntegerRun run{.unit = half(block + 208)};
  const uint8_t* low = block + index / 4 * 64 + index % 2 * 32;
  const uint8_t* high = block + 128 + index / 4 * 32;
  for (int i = 0; i < 8; ++i) {
    run.codes[i] = fields(low + 4 * i, index / 2 % 2 * 4, 4) | fields(high + 4 * i, index % 4 * 2, 2) << 4;
  }
  for (int h = 0; h < 2; ++h) run.scales[h] = (block[192 + 2 * index + h] ^ 128) - 128;
  return run;
}

// Sets eight codes from a point and a bit for each, which goes to `sign_shift`.
constexpr void set_octet(IntegerRun& run, int octet, uint64_t point, uint32_t signs, int sign_shift) {
  run.codes[2 * octet] = static_cast<uint32_t>(point) | spread(signs) << sign_shift;
  run.codes[2 * octet + 1] = static_cast<uint32_t>(point >> 32) | spread(signs >> 4) << sign_shift;
}

constexpr void set_odd_scales(IntegerRun& run, uint32_t both, int bits) {
  for (int h = 0; h < 2; ++h) run.scales[h] = 2 * field(both, h * bits, bits) + 1;
}

constexpr IntegerRun iq1_s(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block) / 8};
  const uint32_t high = u16(block + 34 + 2 * index);
  for (int i = 0; i < 4; ++i) {
    set_octet(run, i, books.iq1[block[2 + 4 * index + i] | field(high, 3 * i, 3) << 8], (high >> 15) * 255,
              2);
  }
  set_scale(run, 2 * field(high, 12, 3) + 1);
  return run;
}

constexpr IntegerRun iq1_m(const uint8_t* block, int index, const Codebooks& books) {
  uint32_t unit = 0;  // scattered over the top nibbles of the scales' words
  for (int i = 0; i < 4; ++i) unit |= u16(block + 48 + 2 * i) >> 12 << (4 * i);
  IntegerRun run{.unit = f16_to_float(unit) / 8};
  const uint32_t high = u16(block + 32 + 2 * index);
  for (int i = 0; i < 4; ++i) {
    set_octet(run, i, books.iq1[block[4 * index + i] | field(high, 4 * i, 3) << 8],
              field(high, 4 * i + 3, 1) * 255, 2);
  }
  set_odd_scales(run, u16(block + 48 + index / 2 * 2) >> (index % 2 * 6), 3);
  return run;
}

constexpr IntegerRun iq2_xxs(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block) / 8};
  const uint8_t* points = block + 2 + 8 * index;
  const uint32_t signs = u32(points + 4);
  for (int i = 0; i < 4; ++i) set_octet(run, i, books.iq2_xxs[points[i]], with_parity(signs >> (7 * i)), 2);
  set_scale(run, 2 * field(signs, 28, 4) + 1);
  return run;
}

constexpr IntegerRun iq2_xs(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block) / 8};
  for (int i = 0; i < 4; ++i) {
    const uint32_t both = u16(block + 2 + 8 * index + 2 * i);
    set_octet(run, i, books.iq2_xs[both & 511], with_parity(both >> 9), 2);
  }
  set_odd_scales(run, block[66 + index], 4);
  return run;
}

constexpr IntegerRun iq2_s(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block) / 8};
  for (int i = 0; i < 4; ++i) {
    const int point = block[2 + 4 * index + i] | field(block[66 + index], 2 * i, 2) << 8;
    set_octet(run, i, books.iq2_s[point], block[34 + 4 * index + i], 2);
  }
  set_odd_scales(run, block[74 + index], 4);
  return run;
}

constexpr IntegerRun iq3_xxs(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block) / 4};
  const uint8_t* points = block + 2 + 8 * index;
  const uint32_t signs = u32(block + 66 + 4 * index);
  for (int i = 0; i < 4; ++i) {
    const uint64_t both = books.iq3_xxs[points[2 * i]] | uint64_t{books.iq3_xxs[points[2 * i + 1]]} << 32;
    set_octet(run, i, both, with_parity(signs >> (7 * i)), 3);
  }
  set_scale(run, 2 * field(signs, 28, 4) + 1);
  return run;
}

constexpr IntegerRun iq3_s(const uint8_t* block, int index, const Codebooks& books) {
  IntegerRun run{.unit = half(block)};
  const uint32_t signs = u32(block + 74 + 4 * index);
  for (int i = 0; i < 8; ++i) {
    const int point = block[2 + 8 * index + i] | field(block[66 + index], i, 1) << 8;
    run.codes[i] = books.iq3_s[point] | spread(signs >> (4 * i)) << 3;
  }
  set_scale(run, 2 * field(block[106 + index / 2], index % 2 * 4, 4) + 1);
  return run;
}

constexpr IntegerRun iq4_xs(const uint8_t* block, int index) {
  IntegerRun run = nibbles(block + 8 + 16 * index, half(block));
  set_scale(run, field(u32(block + 4), 4 * index, 4) + 16 * field(u16(block + 2), 2 * index, 2) - 32);
  return run;
}

// The unit is 2^(exponent - 128), since the levels are doubled.
constexpr IntegerRun mxfp4(const uint8_t* block) {
  const uint32_t exponent = block[0];
  return nibbles(block + 1,
                 std::bit_cast<float>(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23));
}

}  // namespace blocks

// Weights [32 * index, 32 * index + 32) of a block. Those of kInt8Row still lack their row's scale.
constexpr IntegerRun decode_run(WeightFormat format, const uint8_t* block, int index,
                                const Codebooks& books) {
  using blocks::half;
  switch (format) {
    case WeightFormat::kInt8Row: return blocks::bytes(block, 1, 0x80);
    case WeightFormat::kInt4Group32:
    case WeightFormat::kInt4Group128: return blocks::group(block, index, 4);
    case WeightFormat::kInt8Group32:
    case WeightFormat::kInt8Group128: return blocks::group(block, index, 8);
    case WeightFormat::kQ40:
    case WeightFormat::kIq4Nl: return blocks::nibbles(block + 2, half(block));
    case WeightFormat::kQ41: return blocks::with_minimum(blocks::nibbles(block + 4, half(block)), block + 2);
    case WeightFormat::kQ50: return blocks::five_bits(block + 2, half(block));
    case WeightFormat::kQ51:
      return blocks::with_minimum(blocks::five_bits(block + 4, half(block)), block + 2);
    case WeightFormat::kQ80: return blocks::bytes(block + 2, half(block), 0x80);
    case WeightFormat::kQ2K: return blocks::q2_k(block, index);
    case WeightFormat::kQ3K: return blocks::q3_k(block, index);
    case WeightFormat::kQ4K: return blocks::q45_k(block, index, false);
    case WeightFormat::kQ5K: return blocks::q45_k(block, index, true);
    case WeightFormat::kQ6K: return blocks::q6_k(block, index);
    case WeightFormat::kIq1S: return blocks::iq1_s(block, index, books);
    case WeightFormat::kIq1M: return blocks::iq1_m(block, index, books);
    case WeightFormat::kIq2Xxs: return blocks::iq2_xxs(block, index, books);
    case WeightFormat::kIq2Xs: return blocks::iq2_xs(block, index, books);
    case WeightFormat::kIq2S: return blocks::iq2_s(block, index, books);
    case WeightFormat::kIq3Xxs: return blocks::iq3_xxs(block, index, books);
    case WeightFormat::kIq3S: return blocks::iq3_s(block, index, books);
    case WeightFormat::kIq4Xs: return blocks::iq4_xs(block, index);
    case WeightFormat::kMxfp4: return blocks::mxfp4(block);
    default: return {};
  }
}

}  // namespace qwick
