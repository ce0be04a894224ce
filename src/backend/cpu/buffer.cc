#include "backend/cpu/buffer.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstdint>
#include <cstring>

#include "base/error.h"
#include "base/numbers.h"

namespace qwick::cpu {

void Unmap::operator()(void* memory) const { munmap(memory, bytes); }

std::unique_ptr<void, Unmap> map_memory(size_t bytes, Paging paging) {
  if (bytes == 0) return nullptr;
  constexpr size_t kHugePage = size_t{2} << 20;
  constexpr size_t kLargestSmallPage = size_t{64} << 10;
  const size_t kept = round_up(bytes, kLargestSmallPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | (paging == Paging::kSmall ? MAP_NORESERVE : 0);
  void* mapped = mmap(nullptr, kept + kHugePage, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (mapped == MAP_FAILED) {
    throw Error("out of memory: cannot reserve {} MiB ({})", ceil_div(bytes, size_t{1} << 20),
                std::strerror(errno));
  }
  // Only aligned ranges get huge pages. The rest is given back, so that no huge page reaches past the end.
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t skipped = round_up(address, kHugePage) - address;
  std::byte* memory = static_cast<std::byte*>(mapped) + skipped;
  if (skipped > 0) munmap(mapped, skipped);
  munmap(memory + kept, kHugePage - skipped);
  madvise(memory, kept, paging == Paging::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return {memory, Unmap{kept}};
}

}  // namespace qwick::cpu
