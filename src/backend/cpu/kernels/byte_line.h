#pragma once

#include "backend/cpu/kernels/simd.h"
#include "quant/integer_blocks.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// A run of one row's activations, rounded to int8. For AMX it holds them in BF16 instead.
struct alignas(kCacheLineBytes) ByteLine {
  uint32_t words[kRunValues / 4];
  float step_size;
  // 1.5 * 2^23 steps. If the step is a power of two, adding an integer to its bits adds that many steps.
  float anchor;
  // These are of the whole run, of its first half, and of its second.
  float sums[3];      // of the rounded values
  int32_t biases[3];  // -128 times the sums of the bytes, for weights that are made unsigned
};

// Whether a format's kernel needs steps that are powers of two, which save it a multiplication in eleven.
// They are on average 1.5 times as coarse as a run needs: finer, on real activations, than the one step for
// each block of 256 that these formats were made for.
constexpr bool wants_power_steps(WeightFormat format) { return format_info(format).block_values == 256; }

// Runs at equal distances, and where their lines go.
struct RunSeries {
  const float* values;
  ptrdiff_t values_stride;
  ByteLine* lines;
  ptrdiff_t lines_stride;
  int count;
};

void round_to_bytes(const RunSeries& runs, bool has_power_steps);
#if HWY_NATIVE_DOT_BF16
void round_to_pairs(const RunSeries& runs);
#endif

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
