#include "backend/cuda/kernel.cuh"
#include "backend/cuda/transfers.h"

namespace qwick::cuda {
namespace {

constexpr int kThreads = 256;

template <typename T>
__device__ void copy_as(std::byte* to, const std::byte* from, size_t bytes) {
  const auto* __restrict__ source = reinterpret_cast<const T*>(from);
  auto* __restrict__ target = reinterpret_cast<T*>(to);
#pragma unroll 4
  for (size_t i = blockIdx.x * kThreads + threadIdx.x; i < bytes / sizeof(T); i += gridDim.x * kThreads) {
    target[i] = source[i];
  }
}

__global__ void copy_kernel(const Region* regions, Transfer transfer, std::byte* host) {
  const Region region = regions[blockIdx.y];
  const auto entry = [&](int index, bool is_on_host) {
    return is_on_host ? host + region.host_offset : region.entries + index * region.entry_bytes;
  };
  std::byte* to = entry(transfer.to, transfer.route == Transfer::kToHost);
  const std::byte* from = entry(transfer.from, transfer.route == Transfer::kFromHost);
  if (region.entry_bytes % sizeof(uint4) == 0) return copy_as<uint4>(to, from, region.entry_bytes);
  copy_as<uint32_t>(to, from, region.entry_bytes);
}

}  // namespace

void copy_entries(const Gpu& gpu, const Region* regions, int num_regions, const Transfer& transfer,
                  std::byte* host) {
  const dim3 grid(transfer.kind == Transfer::kSlot ? 32 : 4, num_regions);
  launch<copy_kernel>(gpu, {.grid = grid, .threads = kThreads, .overlaps = false}, regions, transfer, host);
}

}  // namespace qwick::cuda
