#pragma once

#include <cstdint>

#include "backend/cpu/buffer.h"
#include "base/thread_pool.h"

namespace qwick::cpu {

// Measures how quickly a pool's threads read memory, with far more of it than the caches hold.
class ReadProbe {
 public:
  // Finds the number of streams a thread with which this machine reads fastest.
  explicit ReadProbe(ThreadPool& pool);

  // From one pass, which takes some hundredths of a second.
  double bytes_per_second() const { return read(num_streams_); }

 private:
  double read(int num_streams) const;

  ThreadPool& pool_;
  int num_pieces_;
  Buffer<uint64_t> memory_;
  int num_streams_ = 1;
};

}  // namespace qwick::cpu
