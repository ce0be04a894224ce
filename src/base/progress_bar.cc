#include "base/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/byte_count.h"

namespace qwick {

ProgressBar::ProgressBar(std::string label, size_t total_bytes, size_t done_bytes, std::FILE* out)
    : label_(std::move(label)),
      total_bytes_(total_bytes),
      first_bytes_(done_bytes),
      terminal_(isatty(fileno(out)) != 0 ? out : nullptr),
      done_bytes_(done_bytes) {}

ProgressBar::~ProgressBar() {
  if (drawn_ == start_) return;
  std::fputs("\r\033[K", terminal_);
  std::fflush(terminal_);
}

void ProgressBar::advance(size_t bytes) {
  constexpr auto kInterval = std::chrono::milliseconds(200);
  constexpr int kWidth = 20;
  if (terminal_ == nullptr || total_bytes_ == 0) return;
  const std::lock_guard lock(mutex_);
  done_bytes_ = std::min(done_bytes_ + bytes, total_bytes_);
  const Clock::time_point now = Clock::now();
  if (now - drawn_ < kInterval) return;
  drawn_ = now;
  const double share = static_cast<double>(done_bytes_) / total_bytes_;
  const double rate = (done_bytes_ - first_bytes_) / std::chrono::duration<double>(now - start_).count();
  // Wrapping is switched off around the line, or a narrow terminal would scroll with each one.
  const std::string line = fmt::format("\r\033[?7l{} [{:<{}}] {:3.0f}% of {}, {}/s\033[K\033[?7h", label_,
                                       std::string(static_cast<size_t>(share * kWidth), '#'), kWidth,
                                       100 * share, format_bytes(total_bytes_), format_bytes(rate));
  std::fputs(line.c_str(), terminal_);
  std::fflush(terminal_);
}

}  // namespace qwick
