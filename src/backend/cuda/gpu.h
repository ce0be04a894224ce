#pragma once

// The card, and memory on it.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace qwick::cuda {

// Throws an Error that says what was being done.
void check(cudaError_t status, const char* doing);

struct Gpu {
  std::string name;
  std::string id;
  int num_cards = 0;  // that this process can see
  int num_sms = 0;
  int block_shared_bytes = 0;  // the most that one block may have
  int sm_shared_bytes = 0;
  bool has_dependent_launch = false;
  bool is_hopper = false;  // wgmma and the copy engine can be used
  cudaStream_t stream = nullptr;

  // Blocks that start early go wherever there is room, which leaves some SMs with two of a kernel and others
  // with none. Blocks with this much shared memory cannot share an SM with each other.
  int exclusive_shared_bytes() const { return sm_shared_bytes / 2; }
  // The most that a block can have beside such a one. The driver takes 1 KiB more for each.
  int companion_shared_bytes() const { return sm_shared_bytes / 2 - 2048; }
};

// Throws an Error that names the fix if the driver or the card cannot be used. The card becomes this
// thread's; other threads start with card 0.
Gpu open_gpu(int card);

// The PTX version of the kernels that the driver chose for this card, such as 90.
cudaError_t find_kernel_version(int& version);

struct DeviceFree {
  void operator()(void* memory) const { cudaFree(memory); }
};
struct PinnedFree {
  void operator()(void* memory) const { cudaFreeHost(memory); }
};
struct EventFree {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
};
using DeviceBytes = std::unique_ptr<std::byte, DeviceFree>;
using PinnedBytes = std::unique_ptr<std::byte, PinnedFree>;  // host memory that kernels can reach
using Event = std::unique_ptr<CUevent_st, EventFree>;

DeviceBytes allocate(size_t bytes);
PinnedBytes allocate_pinned(size_t bytes);
Event make_event(unsigned flags = cudaEventDisableTiming);

// Lays arrays out one after another. With no memory behind it, it only adds up their sizes.
class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(std::byte* memory = nullptr) : base_(reinterpret_cast<uintptr_t>(memory)) {}

  template <typename T>
  T* take(size_t count) {
    T* array = reinterpret_cast<T*>(base_ + used_);
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    return array;
  }

  size_t used_bytes() const { return used_; }

 private:
  uintptr_t base_;
  size_t used_ = 0;
};

// Division by a number that is fixed at launch. Exact while value * divisor is below 2^31.
class Divisor {
 public:
  explicit Divisor(int divisor) : divisor_(divisor), inverse_((uint64_t{1} << 31) / divisor + 1) {}

  constexpr int divisor() const { return divisor_; }
  constexpr int quotient(int value) const { return static_cast<int>(uint64_t{2U * value} * inverse_ >> 32); }
  constexpr int remainder(int value) const { return value - quotient(value) * divisor_; }

 private:
  int divisor_;
  uint32_t inverse_;
};

// The bits of a BF16 value.
using Bf16 = uint16_t;

// Rows of values on the device. Each starts on a 16-byte boundary.
template <typename T>
struct Rows {
  T* values = nullptr;
  int stride = 0;

  constexpr T* operator[](int row) const { return values + static_cast<ptrdiff_t>(row) * stride; }
};

}  // namespace qwick::cuda
