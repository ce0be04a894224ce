#pragma once

#include <sys/types.h>

#include <chrono>
#include <span>
#include <stop_token>
#include <string>
#include <vector>

#include "media/descriptor.h"

namespace qwick {

// A run of ffmpeg or ffprobe, with no shell, and with limits on its time and memory. It inherits no file but
// its input, and no variable but those that find it and its libraries. It is killed when this is destroyed.
class ChildProcess {
 public:
  static constexpr const char* kInputPath = "/proc/self/fd/0";  // by which it can seek in its input

  // Throws InvalidRequest if the program is not installed.
  ChildProcess(std::vector<std::string> arguments, const Descriptor& input,
               std::chrono::milliseconds time_limit, std::stop_token stop);
  ChildProcess(const ChildProcess&) = delete;
  ~ChildProcess();

  // Fills `buffer` from its output, or as much as comes before the end. Throws InvalidRequest when time is up
  // or a stop is requested.
  size_t read(std::span<char> buffer);

  // The start of what it has written to its standard error.
  const std::string& complaints() const { return complaints_; }

  // Call it once the output has ended.
  bool has_succeeded();

 private:
  void check_time() const;
  void take_complaints();

  std::string program_;
  std::chrono::milliseconds time_limit_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::stop_token stop_;
  pid_t id_ = 0;  // 0 once it is reaped
  Descriptor output_;
  Descriptor errors_;
  std::string complaints_;
};

}  // namespace qwick
