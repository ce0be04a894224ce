#pragma once

#include <cstdint>
#include <vector>

namespace qwick {

// Lends the ids in [0, capacity), each to any number of holders: the one freed last, or else the lowest that
// was never lent. So no id reaches the most that were ever out at once, and lazily mapped memory beyond that
// stays untouched.
class IdPool {
 public:
  explicit IdPool(int capacity) : capacity_(capacity) {}

  int capacity() const { return capacity_; }
  int num_used() const { return static_cast<int>(num_holders_.size() - freed_.size()); }
  int num_free() const { return capacity_ - num_used(); }

  // One must be free.
  int32_t take() {
    if (freed_.empty()) {
      num_holders_.push_back(1);
      return static_cast<int32_t>(num_holders_.size()) - 1;
    }
    const int32_t id = freed_.back();
    freed_.pop_back();
    share(id);
    return id;
  }

  void share(int32_t id) { ++num_holders_[id]; }

  void give_back(int32_t id) {
    if (--num_holders_[id] == 0) freed_.push_back(id);
  }

 private:
  int capacity_;
  std::vector<int32_t> num_holders_;
  std::vector<int32_t> freed_;
};

}  // namespace qwick
