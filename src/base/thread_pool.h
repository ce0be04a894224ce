#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace qwick {

// Shares the items of one loop at a time among threads, the caller included. A loop waits for its items and
// not for the threads, so one that is slow or asleep holds nothing up. Idle threads spin briefly, then sleep.
class ThreadPool {
 public:
  explicit ThreadPool(int num_threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int num_threads() const { return num_threads_; }

  // Calls task(item, thread) for each item in [0, count), where thread < num_threads(). The task must neither
  // throw nor use the pool. Threads take one item at a time, so put the costliest first.
  template <typename Task>
  void for_each(int count, const Task& task) {
    run({call<Task>, &task, count}, 1);
  }

  // The same for items of equal cost. Each thread goes through a share of neighbours, so that it reads memory
  // in one long stream, and then helps with the ends of the others.
  template <typename Task>
  void for_each_in_runs(int count, const Task& task) {
    run({call<Task>, &task, count}, num_threads_);
  }

 private:
  // A number that threads can wait on.
  class Counter {
   public:
    alignas(64) std::atomic<int> value = 0;

    template <typename Predicate>
    void wait_until(const Predicate& is_ready);
    // To be called after a change that waiting threads must see.
    void wake();

   private:
    std::atomic<int> num_sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  struct Loop {
    void (*call)(const void* task, int item, int thread) noexcept = nullptr;
    const void* task = nullptr;
    int count = 0;
  };

  // Items that no thread has claimed.
  struct alignas(8) Range {
    int first = 0;
    int end = 0;
  };
  struct alignas(64) Share {
    std::atomic<Range> range;
  };

  template <typename Task>
  static void call(const void* task, int item, int thread) noexcept {
    (*static_cast<const Task*>(task))(item, thread);
  }

  void run(const Loop& loop, int num_shares);
  void take_items(int thread);
  void serve(int thread);
  void stop();

  int num_threads_;
  std::vector<std::thread> workers_;
  std::atomic<bool> is_stopping_ = false;
  Loop loop_;  // stays as it is while any thread holds one of its items
  std::vector<Share> shares_;
  std::atomic<int> num_shares_ = 1;
  Counter num_loops_;
  Counter unfinished_;
};

}  // namespace qwick
