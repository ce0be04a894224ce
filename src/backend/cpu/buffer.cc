#include "backend/cpu/buffer.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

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
  const size_t kept = round_up(bytes, paging == Paging::kLargeParts ? kHugePage : kLargestSmallPage);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS |
                    (paging == Paging::kSmall || paging == Paging::kLargeParts ? MAP_NORESERVE : 0);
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
  madvise(memory, kept, paging == Paging::kSmall ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  if (paging == Paging::kShared) {
    // The kernel keeps to the nodes that this process may use. Where it refuses, pages lie near the thread
    // that packs them, and all threads pack.
    constexpr uint64_t kEveryNode = ~uint64_t{0};
    syscall(SYS_mbind, memory, kept, MPOL_INTERLEAVE, &kEveryNode, 64, 0);
  }
  return {memory, Unmap{kept}};
}

}  // namespace qwick::cpu
