#pragma once

// The vision tower's operations on the card.

#include "backend/cuda/gpu.h"
#include "backend/vision_backend.h"

namespace qwick::cuda {

// As Backend describes them.
std::unique_ptr<VisionBackend> open_vision(const Gpu& gpu, const VisionShape& shape, int max_patches);
size_t vision_bytes(const Gpu& gpu, const VisionShape& shape, int max_patches);

}  // namespace qwick::cuda
