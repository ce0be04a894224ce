#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/resources.h"
#include "backend/cpu/step_state.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// What one layer keeps for one sequence.
size_t delta_state_bytes(const DeltaShape& shape);

struct DeltaLayer {
  DeltaShape shape;
  float epsilon;
  const FloatRows& projected;
  const DeltaWeights& weights;
  const LazyCache<DeltaCache>& cache;
  const FloatRows& out;
};

// Causal convolution, gated delta rule and gated norm.
void run_delta_rule(const DeltaLayer& layer, const StepState& step, ThreadPool& pool);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
