#pragma once

#include <cstdint>
#include <vector>

namespace qwick {

// Lends the ids in [0, capacity): the one given back last, or else the lowest that was never lent. So no id
// reaches the most that were ever out at once, and lazily mapped memory beyond that stays untouched.
class IdPool {
 public:
  explicit IdPool(int capacity) : capacity_(capacity) {}

  int num_free() const { return capacity_ - num_touched_ + static_cast<int>(returned_.size()); }

  // One must be free.
  int32_t take() {
    if (returned_.empty()) return num_touched_++;
    const int32_t id = returned_.back();
    returned_.pop_back();
    return id;
  }

  void give_back(int32_t id) { returned_.push_back(id); }

 private:
  int capacity_;
  int32_t num_touched_ = 0;
  std::vector<int32_t> returned_;
};

}  // namespace qwick
