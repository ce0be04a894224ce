#include "backend/cuda/transfers.h"

namespace qwick::cuda {

void Transfers::add_region(Transfer::Kind kind, void* entries, size_t entry_bytes) {
  Layout& layout = layouts_[kind];
  layout.regions.push_back({static_cast<std::byte*>(entries), entry_bytes, layout.host_bytes});
  layout.host_bytes += round_up(entry_bytes, Arena::kAlignment);
}

void Transfers::make(const Transfer& transfer) {
  Layout& layout = layouts_[transfer.kind];
  if (layout.regions.empty()) return;
  if (!layout.device_regions) {
    const size_t bytes = layout.regions.size() * sizeof(Region);
    layout.device_regions = allocate(bytes);
    check(cudaMemcpyAsync(layout.device_regions.get(), layout.regions.data(), bytes, cudaMemcpyHostToDevice,
                          gpu_.stream),
          "copying cached state");
  }
  std::byte* host = nullptr;
  if (transfer.route != Transfer::kOnDevice) {
    const size_t index = transfer.route == Transfer::kToHost ? transfer.to : transfer.from;
    if (index >= layout.host_entries.size()) layout.host_entries.resize(index + 1);
    if (!layout.host_entries[index]) layout.host_entries[index] = allocate_pinned(layout.host_bytes);
    host = layout.host_entries[index].get();
  }
  copy_entries(gpu_, reinterpret_cast<Region*>(layout.device_regions.get()),
               static_cast<int>(layout.regions.size()), transfer, host);
}

}  // namespace qwick::cuda
