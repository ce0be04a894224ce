#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace qwick {

// A failure that the user can act on. Its message is shown as it is, so it names the cause.
class Error : public std::runtime_error {
 public:
  template <typename... Args>
  explicit Error(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(fmt::format(format, std::forward<Args>(args)...)) {}
};

// One request is at fault, and nothing else is harmed.
class InvalidRequest : public Error {
 public:
  using Error::Error;
};

}  // namespace qwick
