#pragma once

// The processes that run one model together, and the messages between their hosts. Rank 0 leads: it plans
// each step and draws the tokens.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace qwick {

// One thread at a time uses it. Every rank must make the same calls in the same order, but for `send` and
// `receive`. A failure throws Error. Destroying it waits for all ranks, unless an exception is on its way.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual Rank rank() const = 0;
  virtual Rank rank_on_machine() const = 0;

  // From rank 0 to all others.
  virtual void send(std::span<const std::byte> message) = 0;
  // The message lasts until the next call. A long wait leaves the core idle, here and in `exchange`.
  virtual std::span<const std::byte> receive() = 0;

  // Every rank's value, in their order.
  template <typename T>
  std::vector<T> exchange(const T& own) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(rank().count);
    exchange_bytes(std::as_bytes(std::span(&own, 1)), std::as_writable_bytes(std::span(all)));
    return all;
  }
  void wait_for_all() { exchange(std::byte{}); }

  DeviceMemory least(DeviceMemory memory) {
    for (const DeviceMemory& other : exchange(memory))
      memory = {std::min(memory.total_bytes, other.total_bytes),
                std::min(memory.free_bytes, other.free_bytes)};
    return memory;
  }

  // These two are for the CPU's steps.
  virtual void sum(std::span<float> values) = 0;
  // Rank 0 gets each rank's logits, of its Rank::tokens, side by side in `all`.
  struct RowPart {
    float* values = nullptr;
    size_t stride = 0;
  };
  virtual void gather(RowPart own, int num_rows, int vocab_size, RowPart all) = 0;

 private:
  virtual void exchange_bytes(std::span<const std::byte> own, std::span<std::byte> all) = 0;
};

// How many ranks mpirun or srun has started, with this process among them; 1 if neither has.
int num_launched_ranks();

// Loads MPI, and meets the others.
std::unique_ptr<Ranks> open_ranks();

}  // namespace qwick
