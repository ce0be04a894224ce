#pragma once

// Host memory for spilled slots or pages. Pinning is slow, so another thread does it, some way ahead of need.

#include <future>
#include <vector>

#include "backend/cuda/gpu.h"

namespace qwick::cuda {

class HostEntries {
 public:
  struct Entry {
    std::byte* bytes = nullptr;
    bool is_pinned = false;  // kernels can reach it; a system may refuse that for large amounts
  };

  explicit HostEntries(size_t entry_bytes);

  // Quick if indices first come in rising order.
  Entry operator[](size_t index);

 private:
  struct Slab {
    PinnedBytes pinned;
    std::unique_ptr<std::byte[]> ordinary;
  };

  size_t entry_bytes_;
  size_t slab_entries_;
  std::vector<std::shared_future<Slab>> slabs_;
};

}  // namespace qwick::cuda
