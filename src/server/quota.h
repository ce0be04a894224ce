#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <utility>

namespace qwick {

// A bounded amount of something, of which requests hold shares. Any thread may use it.
class Quota {
 public:
  // Given back when it goes, which may be after the quota has. One thread at a time may use it.
  class Share {
   public:
    Share() = default;
    explicit Share(const Quota& quota) : limit_(quota.limit_), total_(quota.total_) {}
    Share(Share&& other) noexcept { *this = std::move(other); }
    Share& operator=(Share&& other) noexcept {
      add(-amount_);
      limit_ = other.limit_;
      total_ = std::move(other.total_);
      amount_ = std::exchange(other.amount_, 0);
      return *this;
    }
    ~Share() { add(-amount_); }

    int64_t amount() const { return amount_; }

    void add(int64_t amount) {
      if (amount != 0) *total_ += amount;
      amount_ += amount;
    }

    // Fails if the other shares have reached the limit. So no request is too large to be served alone.
    [[nodiscard]] bool try_add(int64_t amount) {
      int64_t total = *total_;
      do {
        if (total - amount_ >= limit_) return false;
      } while (!total_->compare_exchange_weak(total, total + amount));
      amount_ += amount;
      return true;
    }

   private:
    int64_t limit_ = 0;
    std::shared_ptr<std::atomic<int64_t>> total_;
    int64_t amount_ = 0;
  };

  explicit Quota(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t total() const { return *total_; }
  bool is_full() const { return total() >= limit_; }

 private:
  int64_t limit_;
  std::shared_ptr<std::atomic<int64_t>> total_ = std::make_shared<std::atomic<int64_t>>(0);
};

}  // namespace qwick
