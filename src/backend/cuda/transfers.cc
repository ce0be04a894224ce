#include "backend/cuda/transfers.h"

namespace qwick::cuda {

void Transfers::add_region(Transfer::Kind kind, void* entries, size_t entry_bytes) {
  Layout& layout = layouts_[kind];
  layout.regions.push_back({static_cast<std::byte*>(entries), entry_bytes, layout.host_bytes});
  layout.host_bytes += round_up(entry_bytes, Arena::kAlignment);
}

void Transfers::copy_without_kernel(const Layout& layout, const Transfer& transfer, std::byte* host) const {
  const bool is_to_host = transfer.route == Transfer::kToHost;
  for (const Region& region : layout.regions) {
    std::byte* on_card = region.entries + (is_to_host ? transfer.from : transfer.to) * region.entry_bytes;
    std::byte* on_host = host + region.host_offset;
    check(cudaMemcpyAsync(is_to_host ? on_host : on_card, is_to_host ? on_card : on_host, region.entry_bytes,
                          cudaMemcpyDefault, gpu_.stream),
          "copying cached state");
  }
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
    if (!layout.host_entries) layout.host_entries.emplace(layout.host_bytes, layout.num_expected);
    const HostEntries::Entry entry = (*layout.host_entries)[index];
    if (!entry.is_pinned) return copy_without_kernel(layout, transfer, entry.bytes);
    host = entry.bytes;
  }
  copy_entries(gpu_, reinterpret_cast<Region*>(layout.device_regions.get()),
               static_cast<int>(layout.regions.size()), transfer, host);
}

}  // namespace qwick::cuda
