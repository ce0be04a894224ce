#pragma once

#include "backend/cuda/kernel.cuh"
#include "backend/cuda/product_io.h"

namespace qwick::cuda {

// Writes a product's results to four neighbouring columns, as far as they are within `width`.
class FourColumns {
 public:
  __device__ FourColumns(const Destination& out, int column, int width)
      : kind_(out.kind),
        stride_(out.stride * value_bytes()),
        first_(static_cast<char*>(out.values) + column * value_bytes()),
        count_(min(width - column, 4)),
        is_whole_(count_ == 4 && reinterpret_cast<uintptr_t>(out.values) % 16 == 0) {}

  __device__ void write(int row, float4 four) const {
    char* at = first_ + static_cast<ptrdiff_t>(row) * stride_;
    if (is_whole_) {
      if (kind_ == Destination::kStoreBf16) store_as(at, pack_bf16(four));
      if (kind_ == Destination::kStoreF32) store_as(at, four);
      if (kind_ == Destination::kAddF32) add_to(reinterpret_cast<float*>(at), four);
      return;
    }
#pragma unroll 1
    for (int i = 0; i < count_; ++i, at += value_bytes(), four = {four.y, four.z, four.w, 0}) {
      if (kind_ == Destination::kStoreBf16) store_as(at, to_bf16(four.x));
      if (kind_ == Destination::kStoreF32) store_as(at, four.x);
      if (kind_ == Destination::kAddF32) add_to(reinterpret_cast<float*>(at), four.x);
    }
  }

 private:
  __device__ int value_bytes() const { return kind_ == Destination::kStoreBf16 ? 2 : 4; }

  Destination::Kind kind_;
  int stride_;  // in bytes
  char* first_;
  int count_;
  bool is_whole_;
};

}  // namespace qwick::cuda
