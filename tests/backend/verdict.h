#pragma once

#include <string>
#include <vector>

#include "tests/backend/table.h"

namespace qwick::checks {

// Gathers what goes wrong in one case on one back end, and reports it as one short failure when it goes.
class Verdict {
 public:
  explicit Verdict(std::string name) : name_(std::move(name)) {}
  Verdict(const Verdict&) = delete;
  Verdict& operator=(const Verdict&) = delete;
  ~Verdict();

  // Each value must be finite and within 6 standard deviations of the exact one. A small fault in all of a
  // row could pass that, so the root mean square of a row's errors must also be within 2.
  // Where the exact value is NaN, anything will do.
  void compare(const std::string& step, const Table& actual, const Estimate& expected);
  void fail(const std::string& step, const std::string& details);

 private:
  std::string name_;
  std::string details_;
  std::vector<std::string> failed_steps_;
  float worst_ratio_ = 0;
};

}  // namespace qwick::checks
