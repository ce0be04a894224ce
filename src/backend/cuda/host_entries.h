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

  // Memory is taken ahead of need only for the first `num_expected` entries.
  HostEntries(size_t entry_bytes, size_t num_expected);

  // Quick if indices first come in rising order.
  Entry operator[](size_t index);

 private:
  struct Slab {
    PinnedBytes pinned;
    std::unique_ptr<std::byte[]> ordinary;
  };

  struct Place {
    std::shared_future<Slab> slab;
    size_t offset;
  };

  void add_slab(size_t num_entries);

  size_t entry_bytes_;
  size_t num_expected_;
  std::vector<Place> places_;  // of each entry
};

}  // namespace qwick::cuda
