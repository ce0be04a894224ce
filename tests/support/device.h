#pragma once

#include <cstdlib>
#include <string_view>

#include "backend/device.h"

namespace qwick {

// The CPU, unless QWICK_DEVICE is cuda.
inline Device test_device() {
  const char* name = std::getenv("QWICK_DEVICE");
  return name != nullptr && std::string_view(name) == "cuda" ? Device::kCuda : Device::kCpu;
}

}  // namespace qwick
