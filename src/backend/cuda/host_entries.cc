#include "backend/cuda/host_entries.h"

#include "base/numbers.h"

namespace qwick::cuda {
namespace {

constexpr size_t kSlabBytes = size_t{64} << 20;
constexpr size_t kSlabsAhead = 3;

}  // namespace

HostEntries::HostEntries(size_t entry_bytes)
    : entry_bytes_(entry_bytes), slab_entries_(ceil_div(kSlabBytes, entry_bytes)) {}

HostEntries::Entry HostEntries::operator[](size_t index) {
  while (slabs_.size() <= index / slab_entries_ + kSlabsAhead) {
    slabs_.push_back(std::async(std::launch::async, [bytes = slab_entries_ * entry_bytes_] {
      void* memory = nullptr;
      if (cudaMallocHost(&memory, bytes) == cudaSuccess)
        return Slab{PinnedBytes(static_cast<std::byte*>(memory))};
      return Slab{.ordinary = std::make_unique_for_overwrite<std::byte[]>(bytes)};
    }));
  }
  const Slab& slab = slabs_[index / slab_entries_].get();
  std::byte* first = slab.pinned ? slab.pinned.get() : slab.ordinary.get();
  return {first + index % slab_entries_ * entry_bytes_, slab.pinned != nullptr};
}

}  // namespace qwick::cuda
