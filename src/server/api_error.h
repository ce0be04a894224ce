#pragma once

#include <stdexcept>
#include <string>

#include "server/http.h"

namespace qwick {

enum class ErrorShape { kOpenAi, kAnthropic };

constexpr std::string_view kTooLongCode = "context_length_exceeded";

// Why one request is not served.
class ApiError : public std::runtime_error {
 public:
  ApiError(int status, const std::string& message, std::string field = {}, std::string code = {})
      : std::runtime_error(message), status_(status), field_(std::move(field)), code_(std::move(code)) {}

  // A 400 whose message is the field's name and then `problem`.
  static ApiError in_field(const std::string& field, const std::string& problem);
  // For use in a catch block. What is not the request's fault becomes a 500.
  static ApiError from_current_exception();

  int status() const { return status_; }
  // Unlike the message, these two never quote the request, so they may be logged.
  const std::string& field() const { return field_; }
  const std::string& code() const { return code_; }

  HttpResponse response(ErrorShape shape = ErrorShape::kOpenAi) const;

 private:
  int status_;
  std::string field_;
  std::string code_;
};

}  // namespace qwick
