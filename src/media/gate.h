#pragma once

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "media/media_limits.h"
#include "media/stop.h"

namespace qwick {

// Lends out parts of a fixed amount of something.
class Gate {
 public:
  class Share {
   public:
    Share(Gate& gate, size_t amount) : gate_(gate), amount_(amount) {}
    Share(const Share&) = delete;
    ~Share() {
      const std::lock_guard lock(gate_.mutex_);
      gate_.free_ += amount_;
      gate_.freed_.notify_all();
    }

    size_t amount() const { return amount_; }

   private:
    Gate& gate_;
    size_t amount_;
  };

  explicit Gate(size_t total) : total_(total), free_(total) {}

  // One who wants more than there is gets it all.
  [[nodiscard]] Share wait_for(size_t amount, const std::stop_token& stop) {
    amount = std::min(amount, total_);
    std::unique_lock lock(mutex_);
    freed_.wait(lock, stop, [&] { return free_ >= amount; });
    throw_if_stopped(stop);
    free_ -= amount;
    return {*this, amount};
  }

  // Never waits, and so may give nothing.
  [[nodiscard]] Share take_up_to(size_t amount) {
    const std::lock_guard lock(mutex_);
    amount = std::min(amount, free_);
    free_ -= amount;
    return {*this, amount};
  }

 private:
  size_t total_;
  size_t free_;
  std::mutex mutex_;
  std::condition_variable_any freed_;
};

// What all the media of a process share.
struct MediaGates {
  explicit MediaGates(int num_threads) : num_threads(num_threads), helpers(num_threads - 1) {}

  int num_threads;
  Gate helpers;  // threads, beside those that call
  Gate decoding_bytes{kDecodingBytes};
  // Apart, so that a quick look at one video never waits for the decoding of others.
  Gate probes{kMaxFfmpegRuns};
  Gate ffmpeg_runs{kMaxFfmpegRuns};
};

}  // namespace qwick
