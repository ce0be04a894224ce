#pragma once

// Activations in the form that a tiled product's tensor cores take.

#include "backend/cuda/product_io.h"

namespace qwick::cuda {

// BF16, F16, or FP8 with a scale for each kFp8Block values of a row.
struct Operand {
  WeightFormat format = WeightFormat::kBf16;
  Rows<uint8_t> bytes;
  Rows<float> scales;
};

inline Operand as_operand(Rows<Bf16> rows) {
  return {WeightFormat::kBf16, {reinterpret_cast<uint8_t*>(rows.values), 2 * rows.stride}};
}

// The operand format that weights of this format are multiplied with. Only Hopper's path multiplies in FP8.
constexpr WeightFormat operand_format(const Gpu& gpu, WeightFormat weights) {
  return is_packed(weights) || (weights == WeightFormat::kFp8Block && !gpu.is_hopper) ? WeightFormat::kBf16
                                                                                      : weights;
}

// The same rows in each format that is wanted. Those with no memory are not made.
struct Operands {
  Operand bf16{WeightFormat::kBf16};
  Operand f16{WeightFormat::kF16};
  Operand fp8{WeightFormat::kFp8Block};

  constexpr Operand& in(WeightFormat format) {
    return format == WeightFormat::kBf16 ? bf16 : format == WeightFormat::kF16 ? f16 : fp8;
  }
  constexpr const Operand& in(WeightFormat format) const { return const_cast<Operands*>(this)->in(format); }
};

constexpr int kMostNormedWidth = 16384;

void make_operands(const Gpu& gpu, const NormedRows& in, const Operands& out);
void make_operands(const Gpu& gpu, Rows<Bf16> in, int num_rows, int width, const Operands& out);

}  // namespace qwick::cuda
