#pragma once

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/matrix.h"

namespace qwick::cuda {

__device__ inline float4 load_four(const Weights& table, int row, int column) {
  if (table.format == WeightFormat::kFp8Block) {
    const uchar4 bits = load_as<uchar4>(table.at(row, 0) + column);
    return float4{fp8_to_float(bits.x), fp8_to_float(bits.y), fp8_to_float(bits.z), fp8_to_float(bits.w)} *
           *table.scale_at(row, column / kFp8Block);
  }
  const uint2 bits = load_as<uint2>(table.at(row, 0) + 2 * column);
  if (table.format == WeightFormat::kBf16) return unpack_bf16(bits);
  return {f16_to_float(bits.x), f16_to_float(bits.x >> 16), f16_to_float(bits.y), f16_to_float(bits.y >> 16)};
}

}  // namespace qwick::cuda
