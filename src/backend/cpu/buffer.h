#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace qwick::cpu {

enum class Paging {
  kHuge,        // for memory that is used whole
  kShared,      // the same, for what all threads read: it is spread evenly over the NUMA nodes
  kSmall,       // for memory that is used here and there, and may be reserved beyond what the machine has
  kLargeParts,  // the same, where the parts that are used are about as large as a huge page
};

struct Unmap {
  size_t bytes = 0;
  void operator()(void* memory) const;
};

// Zeroed and page-aligned. It becomes resident only as it is touched.
std::unique_ptr<void, Unmap> map_memory(size_t bytes, Paging paging);

template <typename T>
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t size, Paging paging = Paging::kHuge)
      : memory_(map_memory(size * sizeof(T), paging)), size_(size) {}

  T* data() const { return static_cast<T*>(memory_.get()); }
  std::span<T> span() const { return {data(), size_}; }

 private:
  std::unique_ptr<void, Unmap> memory_;
  size_t size_ = 0;
};

}  // namespace qwick::cpu
