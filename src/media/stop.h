#pragma once

#include <stop_token>

#include "base/error.h"

namespace qwick {

inline void throw_if_stopped(const std::stop_token& stop) {
  if (stop.stop_requested()) throw InvalidRequest("the request was cancelled");
}

}  // namespace qwick
