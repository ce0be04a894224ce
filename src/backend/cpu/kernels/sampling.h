#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/step_state.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// Floats of scratch that one call of `sample` needs.
size_t sampling_scratch_size(int vocab_size);

// Samples or scores one row. `mask` is one of TokenMasks, or null. The memory of `logits` must reach a whole
// number of vectors. Threads may work on different rows at once.
TokenResult sample(const LogitRow& row, std::span<float> logits, const uint32_t* mask, const StepState& step,
                   float* scratch);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
