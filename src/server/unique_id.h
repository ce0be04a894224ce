#pragma once

#include <fmt/core.h>

#include <random>
#include <string>

namespace qwick {

// For a reply or a call: 24 hexadecimal digits.
inline std::string make_unique_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

}  // namespace qwick
