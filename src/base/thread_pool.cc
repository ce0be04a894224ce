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

}  // namespace

// Spins for longer than the gaps inside a decode step last, then sleeps. It never yields, as
// std::atomic::wait does: on a busy machine that gives away a whole time slice.
void ThreadPool::Counter::wait_until(bool (*is_ready)(int)) {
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
  unclaimed_.value = kStopSignal;
  unclaimed_.wake();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(const Loop& loop, int run_divisor) {
  if (loop.count <= 1 || workers_.empty()) {
    for (int item = 0; item < loop.count; ++item) loop.call(loop.task, item, 0);
    return;
  }
  loop_ = loop;
  run_divisor_.store(run_divisor, std::memory_order_relaxed);
  unfinished_.value.store(loop.count, std::memory_order_relaxed);
  unclaimed_.value = loop.count;
  unclaimed_.wake();
  take_items(0);
  unfinished_.wait_until([](int unfinished) { return unfinished == 0; });
}

void ThreadPool::take_items(int thread) {
  int num_done = 0;
  for (int left = unclaimed_.value; left > 0 && !is_stopping_; left = unclaimed_.value) {
    const int divisor = run_divisor_.load(std::memory_order_relaxed);
    const int wanted = divisor == 0 ? 1 : std::max(left / divisor, 1);
    // This may claim items of a later loop than the one seen above, so the loop is read only afterwards.
    left = unclaimed_.value.fetch_sub(wanted);
    if (left <= 0 || is_stopping_) break;
    const int first = loop_.count - left;
    const int count = std::min(wanted, left);
    for (int item = first; item < first + count; ++item) loop_.call(loop_.task, item, thread);
    num_done += count;
  }
  if (num_done > 0 && unfinished_.value.fetch_sub(num_done) == num_done) unfinished_.wake();
}

void ThreadPool::serve(int thread) {
  while (!is_stopping_) {
    unclaimed_.wait_until([](int unclaimed) { return unclaimed > 0; });
    take_items(thread);
  }
}

}  // namespace qwick
