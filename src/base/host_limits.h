#pragma once

// What this process may use of the machine. `root` is where /proc and /sys are found.

#include <cstddef>
#include <filesystem>

namespace qwick {

// Physical cores in the affinity mask, or fewer under a cgroup's quota. A core's second hardware thread adds
// nothing to work that is bound by memory or by the multipliers.
int usable_cores(const std::filesystem::path& root = "/");

struct HostMemory {
  size_t total_bytes = 0;
  size_t free_bytes = 0;  // counts cached files, which the kernel gives up on demand
};

// The machine's memory, or less under a cgroup's limit.
HostMemory host_memory(const std::filesystem::path& root = "/");

}  // namespace qwick
