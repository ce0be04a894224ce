#pragma once

#include <memory>

#include "backend/backend.h"

namespace qwick {

enum class Device { kAuto, kCpu, kCuda };

struct DeviceOptions {
  Device device = Device::kAuto;
  int num_threads = 0;  // for the CPU; 0 for as many as this process may use
};

// Whether the machine has an NVIDIA GPU that this process is meant to see, usable or not.
bool has_nvidia_gpu();

// kAuto takes the GPU if there is one. A GPU that cannot be used is an Error that names the fix.
std::unique_ptr<Backend> open_backend(const DeviceOptions& options);

}  // namespace qwick
