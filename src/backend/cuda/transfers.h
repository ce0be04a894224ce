#pragma once

// Copies slots and pages, of all layers at once, on the card and to and from host memory.

#include <array>
#include <optional>
#include <vector>

#include "backend/cuda/host_entries.h"
#include "backend/step_plan.h"

namespace qwick::cuda {

// An array with one entry for each slot or page.
struct Region {
  std::byte* entries = nullptr;
  size_t entry_bytes = 0;
  size_t host_offset = 0;  // on the host, one slot's or page's entries of all regions lie together
};

// `host` stands in for the side that the transfer's route puts on the host.
void copy_entries(const Gpu& gpu, const Region* regions, int num_regions, const Transfer& transfer,
                  std::byte* host);

class Transfers {
 public:
  explicit Transfers(const Gpu& gpu) : gpu_(gpu) {}

  void expect_on_host(Transfer::Kind kind, int count) { layouts_[kind].num_expected = count; }
  // All regions come before the first transfer.
  void add_region(Transfer::Kind kind, void* entries, size_t entry_bytes);
  void make(const Transfer& transfer);

 private:
  struct Layout {
    std::vector<Region> regions;
    DeviceBytes device_regions;
    size_t host_bytes = 0;
    int num_expected = 0;
    std::optional<HostEntries> host_entries;
  };

  void copy_without_kernel(const Layout& layout, const Transfer& transfer, std::byte* host) const;

  const Gpu& gpu_;
  std::array<Layout, 2> layouts_;  // by Transfer::Kind
};

}  // namespace qwick::cuda
