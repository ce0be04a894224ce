#include "base/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <system_error>

#include "base/error.h"

namespace qwick {
namespace {

constexpr int kStopSignal = std::numeric_limits<int>::max();

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("yield");
#endif
}

// Spins for longer than the gaps inside a step last, giving way to any thread that wants the core. Then
// sleeps.
template <typename Predicate>
void wait_until(const std::atomic<int>& counter, Predicate is_ready) {
  using Clock = std::chrono::steady_clock;
  constexpr int kSpinsBetweenYields = 512;
  constexpr std::chrono::microseconds kSpinTime{500};
  for (const auto deadline = Clock::now() + kSpinTime; Clock::now() < deadline; std::this_thread::yield()) {
    for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
      if (is_ready(counter.load())) return;
      relax();
    }
  }
  for (int value = counter.load(); !is_ready(value); value = counter.load()) counter.wait(value);
}

}  // namespace

ThreadPool::ThreadPool(int num_threads) : num_threads_(std::max(num_threads, 1)) {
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
  unclaimed_ = kStopSignal;
  unclaimed_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop, int run_divisor) {
  if (loop.count <= 1 || workers_.empty()) {
    for (int item = 0; item < loop.count; ++item) loop.call(loop.task, item, 0);
    return;
  }
  loop_ = loop;
  run_divisor_.store(run_divisor, std::memory_order_relaxed);
  unfinished_.store(loop.count, std::memory_order_relaxed);
  unclaimed_ = loop.count;
  unclaimed_.notify_all();
  take_items(0);
  wait_until(unfinished_, [](int unfinished) { return unfinished == 0; });
}

void ThreadPool::take_items(int thread) {
  int num_done = 0;
  for (int left = unclaimed_; left > 0 && !is_stopping_; left = unclaimed_) {
    const int divisor = run_divisor_.load(std::memory_order_relaxed);
    const int wanted = divisor == 0 ? 1 : std::max(left / divisor, 1);
    // This may claim items of a later loop than the one seen above, so the loop is read only afterwards.
    left = unclaimed_.fetch_sub(wanted);
    if (left <= 0 || is_stopping_) break;
    const int first = loop_.count - left;
    const int count = std::min(wanted, left);
    for (int item = first; item < first + count; ++item) loop_.call(loop_.task, item, thread);
    num_done += count;
  }
  if (num_done > 0 && unfinished_.fetch_sub(num_done) == num_done) unfinished_.notify_one();
}

void ThreadPool::serve(int thread) {
  while (!is_stopping_) {
    wait_until(unclaimed_, [](int unclaimed) { return unclaimed > 0; });
    take_items(thread);
  }
}

}  // namespace qwick
