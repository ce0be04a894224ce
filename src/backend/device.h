#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace qwick {

enum class Device { kAuto, kCpu, kCuda };

struct DeviceOptions {
  Device device = Device::kAuto;
  int num_threads = 0;          // for the CPU; 0 for as many as this process may use
  std::string instruction_set;  // for the CPU: one of cpu_instruction_sets(), or empty for the fastest
  int card = 0;                 // for the GPU: which of the visible ones, counting round and round
};

// Those that this CPU runs, the fastest first: of amx, avx512_bf16, avx512_vnni, avx2_vnni, avx2, neon_dot
// and neon.
std::vector<std::string> cpu_instruction_sets();

// Whether the machine has an NVIDIA GPU that this process is meant to see, usable or not.
bool has_nvidia_gpu();

// kAuto takes the GPU if there is one. A GPU that cannot be used is an Error that names the fix.
std::unique_ptr<Backend> open_backend(const DeviceOptions& options);

}  // namespace qwick
