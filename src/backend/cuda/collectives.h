#pragma once

// What the ranks' cards do together. Each call is queued on a stream, and can be recorded in a graph.

#include <cuda_runtime_api.h>

#include <span>

#include "backend/ranks.h"

namespace qwick::cuda {

class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual void average(std::span<float> values) = 0;
  // Rank 0 gets every rank's values, one after another in `all`.
  virtual void gather(std::span<const float> own, float* all) = 0;
  // From rank 0.
  virtual void broadcast(std::span<std::byte> bytes) = 0;
};

using OpenCollectives = Collectives*(Ranks& ranks, cudaStream_t stream);

}  // namespace qwick::cuda
