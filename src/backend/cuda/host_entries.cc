#include "backend/cuda/host_entries.h"

#include <algorithm>

#include "base/numbers.h"

namespace qwick::cuda {
namespace {

constexpr size_t kSlabBytes = size_t{64} << 20;
constexpr size_t kSlabsAhead = 3;

}  // namespace

HostEntries::HostEntries(size_t entry_bytes, size_t num_expected)
    : entry_bytes_(entry_bytes), num_expected_(num_expected) {}

void HostEntries::add_slab(size_t num_entries) {
  int card = 0;
  check(cudaGetDevice(&card), "pinning host memory");
  const size_t bytes = num_entries * entry_bytes_;
  const std::shared_future<Slab> slab = std::async(std::launch::async, [card, bytes] {
    void* memory = nullptr;
    if (cudaSetDevice(card) == cudaSuccess && cudaMallocHost(&memory, bytes) == cudaSuccess)
      return Slab{PinnedBytes(static_cast<std::byte*>(memory))};
    return Slab{.ordinary = std::make_unique_for_overwrite<std::byte[]>(bytes)};
  });
  for (size_t i = 0; i < num_entries; ++i) places_.push_back({slab, i * entry_bytes_});
}

HostEntries::Entry HostEntries::operator[](size_t index) {
  const size_t slab_entries = ceil_div(kSlabBytes, entry_bytes_);
  const size_t most_entries = std::max(num_expected_, index + 1);
  while (places_.size() < std::min(index + 1 + kSlabsAhead * slab_entries, most_entries))
    add_slab(std::min(slab_entries, most_entries - places_.size()));
  const Slab& slab = places_[index].slab.get();
  std::byte* first = slab.pinned ? slab.pinned.get() : slab.ordinary.get();
  return {first + places_[index].offset, slab.pinned != nullptr};
}

}  // namespace qwick::cuda
