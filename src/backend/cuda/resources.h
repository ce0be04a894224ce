#pragma once

// What the back end's handles are on the card.

#include "backend/cuda/attention.h"
#include "backend/cuda/delta_rule.h"
#include "backend/cuda/hidden_states.h"

namespace qwick::cuda {

struct CudaVector : Vector {
  DeviceBytes memory;
};

struct CudaActivations : Activations {
  DeviceBytes memory;
  int width = 0;
  int stride = 0;
  Precision precision = Precision::kFull;
};

struct CacheMemory {
  DeviceBytes memory;
  size_t bytes = 0;
};

struct CudaKvCache : KvCache, CacheMemory {
  KvPages pages;
};

struct CudaDeltaCache : DeltaCache, CacheMemory {
  DeltaHead* heads = nullptr;
  Bf16* conv_inputs = nullptr;
};

struct CudaHiddenCache : HiddenCache, CacheMemory {
  HiddenStates states;
};

inline const CudaKvCache& own(const KvCache& cache) { return static_cast<const CudaKvCache&>(cache); }
inline const CudaDeltaCache& own(const DeltaCache& cache) {
  return static_cast<const CudaDeltaCache&>(cache);
}
inline const CudaHiddenCache& own(const HiddenCache& cache) {
  return static_cast<const CudaHiddenCache&>(cache);
}
inline const CudaMatrix& own(const Matrix& matrix) { return static_cast<const CudaMatrix&>(matrix); }
inline const CudaActivations& own(const Activations& rows) {
  return static_cast<const CudaActivations&>(rows);
}

inline const float* floats(const Vector* vector) {
  return vector != nullptr ? reinterpret_cast<float*>(static_cast<const CudaVector*>(vector)->memory.get())
                           : nullptr;
}

template <typename T>
Rows<T> rows_of(const Activations& activations) {
  return {reinterpret_cast<T*>(own(activations).memory.get()), own(activations).stride};
}

}  // namespace qwick::cuda
