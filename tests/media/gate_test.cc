#include "media/gate.h"

#include <gtest/gtest.h>

#include <atomic>
#include <thread>
#include <vector>

namespace qwick {
namespace {

TEST(Gate, NeverLendsMoreThanItHas) {
  Gate gate(10);
  std::atomic<size_t> lent = 0;
  std::vector<std::jthread> threads;
  for (const size_t wanted : {3, 4, 6, 25}) {
    threads.emplace_back([&, wanted] {
      for (int turn = 0; turn < 50; ++turn) {
        const Gate::Share share = gate.wait_for(wanted, {});
        EXPECT_LE(lent += share.amount(), 10);
        std::this_thread::sleep_for(std::chrono::microseconds(50));
        lent -= share.amount();
      }
    });
  }
  threads.clear();
  EXPECT_EQ(gate.take_up_to(99).amount(), 10);
}

TEST(Gate, AStopEndsTheWait) {
  Gate gate(1);
  const Gate::Share all = gate.take_up_to(1);
  EXPECT_EQ(gate.take_up_to(1).amount(), 0);
  const std::jthread waiter(
      [&](const std::stop_token& stop) { EXPECT_THROW((void)gate.wait_for(1, stop), InvalidRequest); });
}

}  // namespace
}  // namespace qwick
