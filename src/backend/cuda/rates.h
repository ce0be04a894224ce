#pragma once

#include "backend/backend.h"
#include "backend/cuda/gpu.h"

namespace qwick::cuda {

// How fast the card reads its memory, and how fast its tensor cores run on random values that are already on
// chip.
DeviceRates measure_rates(const Gpu& gpu);

}  // namespace qwick::cuda
