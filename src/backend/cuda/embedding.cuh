#pragma once

#include "backend/cuda/integer_fields.h"
#include "backend/cuda/kernel.cuh"
#include "backend/cuda/matrix.h"

namespace qwick::cuda {

__device__ __noinline__ inline float4 load_packed(const uint8_t* block, WeightFormat format, int row,
                                                  int column, const uint32_t* points) {
  const auto four =
      packed::unpack_four(format, reinterpret_cast<const uint32_t*>(block), row, column, points);
  return {four[0], four[1], four[2], four[3]};
}

__device__ inline float4 load_four(const Weights& table, int row, int column) {
  if (is_packed(table.format)) {
    const uint8_t* block = table.block_at(row / packed::kRows * packed::kRows, column / packed::kColumns);
    return load_packed(block, table.format, row, column, table.points) *
           (has_row_scales(table.format) ? table.scales[row] : 1);
  }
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
