#pragma once

#include "backend/backend.h"
#include "backend/cpu/extensions.h"
#include "backend/cpu/kernels/simd.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// The best of a few tries on all threads. Without BF16 instructions, the BF16 rate is that of FP32.
DeviceRates measure_host_rates(Extensions extensions, ThreadPool& pool);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
