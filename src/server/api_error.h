#pragma once

#include <exception>
#include <string>

#include "server/http.h"

namespace qwick {

enum class ErrorShape { kOpenAi, kAnthropic };

constexpr std::string_view kTooLongCode = "context_length_exceeded";

// Why one request is not served. Copies go to other threads, so each owns its message: ThreadSanitizer cannot
// see how copies of a runtime_error share theirs.
class ApiError : public std::exception {
 public:
  ApiError(int status, std::string message, std::string field = {}, std::string code = {})
      : status_(status), message_(std::move(message)), field_(std::move(field)), code_(std::move(code)) {}

  // A 400 whose message is the field's name and then `problem`.
  static ApiError in_field(const std::string& field, const std::string& problem);
  // For use in a catch block. What is not the request's fault becomes a 500.
  static ApiError from_current_exception();

  const char* what() const noexcept override { return message_.c_str(); }
  int status() const { return status_; }
  // Unlike the message, these two never quote the request, so they may be logged.
  const std::string& field() const { return field_; }
  const std::string& code() const { return code_; }

  HttpResponse response(ErrorShape shape = ErrorShape::kOpenAi) const;

 private:
  int status_;
  std::string message_;
  std::string field_;
  std::string code_;
};

}  // namespace qwick
