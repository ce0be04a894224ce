#pragma once

#include "backend/cpu/kernels/simd.h"
#include "backend/vision_backend.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

std::unique_ptr<VisionBackend> open_cpu_vision(const VisionShape& shape, int max_patches, ThreadPool& pool);
size_t cpu_vision_bytes(const VisionShape& shape, int max_patches);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
