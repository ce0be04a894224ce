#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <chrono>
#include <ctime>

#include "base/numbers.h"

namespace qwick {
namespace {

using namespace std::chrono_literals;

TEST(ThreadPool, RunsEveryItemOnceOnAThreadOfItsOwn) {
  for (const int num_threads : {1, 2, 5}) {
    ThreadPool pool(num_threads);
    std::vector<std::atomic<bool>> is_busy(num_threads);
    for (int loop = 0; loop < 3000; ++loop) {
      std::vector<int> calls(random_bits(num_threads, loop) % 200);
      const auto task = [&](int item, int thread) {
        EXPECT_FALSE(is_busy.at(thread).exchange(true));
        ++calls.at(item);
        is_busy.at(thread) = false;
      };
      if (loop % 3 == 0) {
        pool.for_each(static_cast<int>(calls.size()), task);
      } else {
        pool.for_each_in_runs(static_cast<int>(calls.size()), task);
      }
      ASSERT_EQ(calls, std::vector(calls.size(), 1));
    }
  }
}

// Item 0 ends only after all the others, so the test hangs unless a second thread wakes and takes them.
TEST(ThreadPool, SleepersWakeAndWorkAroundAStalledThread) {
  ThreadPool pool(2);
  for (int loop = 0; loop < 5; ++loop) {
    std::this_thread::sleep_for(5ms);
    std::atomic<int> num_done = 0;
    pool.for_each(50, [&](int item, int) {
      while (item == 0 && num_done < 49) std::this_thread::sleep_for(1ms);
      ++num_done;
    });
    EXPECT_EQ(num_done, 50);
  }
}

TEST(ThreadPool, UsesNoProcessorTimeWhenIdle) {
  ThreadPool pool(4);
  pool.for_each(100, [](int, int) {});
  const std::clock_t start = std::clock();
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 50);
}

}  // namespace
}  // namespace qwick
