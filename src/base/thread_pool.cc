#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <system_error>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"

namespace qwick {
namespace {

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

}  // namespace

// Spins for longer than the gaps inside a decode step last, then sleeps. It never yields, as
// std::atomic::wait does: on a busy machine that gives away a whole time slice.
template <typename Predicate>
void ThreadPool::Counter::wait_until(const Predicate& is_ready) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpinTime{200};
  for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline; relax()) {
    if (is_ready(value)) return;
  }
  std::unique_lock lock(mutex_);
  ++num_sleepers_;
  changed_.wait(lock, [&] { return is_ready(value); });
  --num_sleepers_;
}

void ThreadPool::Counter::wake() {
  if (num_sleepers_ == 0) return;
  // A thread that missed the change holds the lock until it is asleep.
  { const std::lock_guard lock(mutex_); }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int num_threads) : num_threads_(std::max(num_threads, 1)), shares_(num_threads_) {
  try {
    for (int thread = 1; thread < num_threads_; ++thread)
      workers_.emplace_back(&ThreadPool::serve, this, thread);
  } catch (const std::system_error& failure) {
    stop();
    throw Error("cannot start {} threads: {}", num_threads_, failure.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  is_stopping_ = true;
  ++num_loops_.value;
  num_loops_.wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop, int num_shares) {
  if (loop.count <= 1 || workers_.empty()) {
    for (int item = 0; item < loop.count; ++item) loop.call(loop.task, item, 0);
    return;
  }
  loop_ = loop;
  num_shares_.store(num_shares, std::memory_order_relaxed);
  unfinished_.value.store(loop.count, std::memory_order_relaxed);
  const auto border = [&](int64_t share) {
    return static_cast<int>(ceil_div<int64_t>(share * loop.count, num_shares));
  };
  for (int share = 0; share < num_shares; ++share)
    shares_[share].range.store({border(share), border(share + 1)}, std::memory_order_release);
  ++num_loops_.value;
  num_loops_.wake();
  take_items(0);
  unfinished_.wait_until([](int unfinished) { return unfinished == 0; });
}

// A late thread may claim items of a later loop than the one that woke it, so it reads the loop only
// afterwards.
void ThreadPool::take_items(int thread) {
  const int num_shares = num_shares_.load(std::memory_order_relaxed);
  int num_done = 0;
  for (int turn = 0; turn < num_shares; ++turn) {
    std::atomic<Range>& range = shares_[(thread + turn) % num_shares].range;
    for (Range left = range; left.first < left.end; left = range) {
      // The first item of its own share, or the last third of another.
      const int cut = turn == 0 ? left.first + 1 : left.end - std::max((left.end - left.first) / 3, 1);
      const Range front{left.first, cut};
      const Range back{cut, left.end};
      if (!range.compare_exchange_weak(left, turn == 0 ? back : front)) continue;
      const auto [first, end] = turn == 0 ? front : back;
      for (int item = first; item < end; ++item) loop_.call(loop_.task, item, thread);
      num_done += end - first;
    }
  }
  if (num_done > 0 && unfinished_.value.fetch_sub(num_done) == num_done) unfinished_.wake();
}

void ThreadPool::serve(int thread) {
  for (int seen = 0; !is_stopping_;) {
    num_loops_.wait_until([&](int num_loops) { return std::exchange(seen, num_loops) != num_loops; });
    take_items(thread);
  }
}

}  // namespace qwick
