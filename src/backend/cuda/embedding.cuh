#pragma once

#include "backend/cuda/integer_fields.h"
#include "backend/cuda/kernel.cuh"
#include "backend/cuda/matrix.h"

namespace qwick::cuda {

__device__ __noinline__ inline float load_packed(const uint8_t* block, WeightFormat format, int row,
                                                 int column, const uint32_t* points) {
  return packed::unpack_weight(format, reinterpret_cast<const uint32_t*>(block), row, column, points);
}

__device__ inline float4 load_four(const Weights& table, int row, int column) {
  if (is_packed(table.format)) {
    const uint8_t* block = table.block_at(row / packed::kRows * packed::kRows, column / packed::kColumns);
    const auto load = [&](int i) { return load_packed(block, table.format, row, column + i, table.points); };
    return float4{load(0), load(1), load(2), load(3)} *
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
