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
    run({call<Task>, &task, count}, 0);
  }

  // The same for items of equal cost. Threads take runs of neighbours, which shrink towards the end.
  template <typename Task>
  void for_each_in_runs(int count, const Task& task) {
    run({call<Task>, &task, count}, 3 * num_threads_);
  }

 private:
  // A number that threads can wait on.
  class Counter {
   public:
    alignas(64) std::atomic<int> value = 0;

    void wait_until(bool (*is_ready)(int));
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

  template <typename Task>
  static void call(const void* task, int item, int thread) noexcept {
    (*static_cast<const Task*>(task))(item, thread);
  }

  void run(const Loop& loop, int run_divisor);
  void take_items(int thread);
  void serve(int thread);
  void stop();

  int num_threads_;
  std::vector<std::thread> workers_;
  std::atomic<bool> is_stopping_ = false;
  Loop loop_;                         // stays as it is while any thread holds one of its items
  std::atomic<int> run_divisor_ = 0;  // a run is this share of the items left; 0 for single items
  Counter unclaimed_;
  Counter unfinished_;
};

}  // namespace qwick
