#pragma once

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/operand.h"

namespace qwick::cuda {

// The scale that takes a group's largest magnitude to FP8's.
__device__ inline float fp8_scale_for(float largest) { return fmaxf(largest, 1e-10F) * (1 / kFp8Max); }

// A whole warp writes kFp8Block columns of a row, four a lane. Lanes past the row's end are not `in_row`.
__device__ inline void write_operands(const Operands& out, int row, int column, float4 values,
                                      bool in_row = true) {
  if (out.bf16.bytes.values != nullptr && in_row)
    store_as(out.bf16.bytes[row] + 2 * column, pack_bf16(values));
  if (out.f16.bytes.values != nullptr && in_row) {
    store_as(out.f16.bytes[row] + 2 * column,
             uint2{pack_f16(values.x, values.y), pack_f16(values.z, values.w)});
  }
  if (out.fp8.bytes.values != nullptr) {
    const float own = fmaxf(fmaxf(fabsf(values.x), fabsf(values.y)), fmaxf(fabsf(values.z), fabsf(values.w)));
    const float scale = fp8_scale_for(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(own))));
    values = values * __frcp_rn(scale);
    store_as(out.fp8.bytes[row] + column,
             ushort2{pack_fp8(values.x, values.y), pack_fp8(values.z, values.w)});
    if (lane_index() == 0) out.fp8.scales[row][column / kFp8Block] = scale;
  }
}

}  // namespace qwick::cuda
