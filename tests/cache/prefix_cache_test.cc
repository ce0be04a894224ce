#include "cache/prefix_cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace qwick {
namespace {

using enum SnapshotKind;
using Tokens = std::vector<TokenId>;

Tokens run_of(TokenId first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

Tokens operator+(Tokens first, const Tokens& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A cache over memory in which a slot holds its tokens, and a page the prefix that ends in it.
class Rig {
 public:
  struct Running {
    Tokens tokens;
    Lease lease;
    int resumed = 0;
  };

  explicit Rig(const CacheSizes& sizes) : cache(sizes) {}

  // Computes the tokens, leaving these snapshots on the way.
  std::optional<Running> start(const Tokens& tokens, const std::map<int, SnapshotKind>& points = {}) {
    const int size = static_cast<int>(tokens.size());
    const Lookup lookup = cache.look_up(std::span(tokens).first(size - 1));
    if (!cache.has_room(lookup, size, 0)) return {};
    Running running{tokens, cache.open(tokens, lookup, size, true), lookup.length};
    transfer();
    check(running, running.resumed);
    for (int index = running.resumed / kPageTokens; index < pages_for(size); ++index) {
      at(Transfer::kPage, false, running.lease.pages.at(index)) = prefix(tokens, (index + 1) * kPageTokens);
    }
    at(Transfer::kSlot, false, running.lease.slot) = tokens;
    for (const auto& [position, kind] : points) {
      if (position <= running.resumed) continue;
      const int32_t slot = cache.has_state() ? cache.take_snapshot_slot(kind) : kNoSlot;
      transfer();
      if (slot != kNoSlot) at(Transfer::kSlot, false, slot) = prefix(tokens, position);
      if (slot != kNoSlot || !cache.has_state())
        cache.keep(running.lease, prefix(tokens, position), kind, slot);
    }
    return running;
  }

  void finish(Running& running) {
    transfer();
    check(running, static_cast<int>(running.tokens.size()));
    cache.close(running.lease, running.tokens);
  }

  // Returns where it resumed.
  int serve(const Tokens& tokens, const std::map<int, SnapshotKind>& points = {}) {
    Running running = start(tokens, points).value_or(Running());
    finish(running);
    return running.resumed;
  }

  int resumable(const Tokens& tokens) { return cache.look_up(tokens).length; }

  PrefixCache cache;
  std::map<Transfer::Route, int> num_transfers;

 private:
  static Tokens prefix(const Tokens& tokens, int length) {
    return {tokens.begin(), tokens.begin() + std::min<ptrdiff_t>(length, std::ssize(tokens))};
  }

  Tokens& at(Transfer::Kind kind, bool is_on_host, int32_t id) { return memory_[{kind, is_on_host, id}]; }

  void transfer() {
    for (const auto [kind, route, from, to] : cache.take_transfers()) {
      at(kind, route == Transfer::kToHost, to) = at(kind, route == Transfer::kFromHost, from);
      ++num_transfers[route];
    }
  }

  void check(const Running& running, int length) {
    if (cache.has_state()) {
      EXPECT_GE(common_length(at(Transfer::kSlot, false, running.lease.slot), running.tokens), length);
    }
    for (int index = 0; index < pages_for(length); ++index) {
      EXPECT_GE(common_length(at(Transfer::kPage, false, running.lease.pages.at(index)), running.tokens),
                std::min(length, (index + 1) * kPageTokens));
    }
  }

  std::map<std::tuple<Transfer::Kind, bool, int32_t>, Tokens> memory_;
};

constexpr CacheSizes kRoomy{.num_slots = 16, .num_pages = 1000, .slot_bytes = 50, .page_bytes = 1};

CacheSizes with_slots(int num_slots) {
  CacheSizes sizes = kRoomy;
  sizes.num_slots = num_slots;
  return sizes;
}

TEST(IdPool, ReusesWhatWasFreedBeforeAnythingFresh) {
  IdPool pool(3);
  ASSERT_EQ(pool.take(), 0);
  pool.share(0);
  pool.give_back(0);
  EXPECT_EQ(pool.take(), 1);
  pool.give_back(0);
  EXPECT_EQ(pool.num_free(), 2);
  EXPECT_EQ(pool.take(), 0);
}

TEST(PrefixCache, AModelWithStateResumesOnlyAtSnapshots) {
  Rig rig(kRoomy);
  rig.serve(run_of(0, 1000), {{300, kShared}, {900, kTurn}});
  EXPECT_EQ(rig.resumable(run_of(0, 299)), 0);
  EXPECT_EQ(rig.resumable(run_of(0, 899) + run_of(0, 500)), 300);
  EXPECT_EQ(rig.cache.look_up(run_of(0, 899) + run_of(0, 500)).num_matched, 899);
  EXPECT_EQ(rig.resumable(run_of(0, 999)), 900);
  EXPECT_EQ(rig.serve(run_of(0, 1100)), 1000);
  EXPECT_EQ(rig.num_transfers[Transfer::kOnDevice], 2) << "the slot and the partly filled page";
  EXPECT_EQ(rig.cache.idle_bytes(), 4 * 50 + pages_for(1100)) << "no page is held twice";
}

TEST(PrefixCache, AModelWithoutStateResumesAnywhereAndNeedsNoSlots) {
  Rig rig({.num_slots = 1, .num_pages = 100, .page_bytes = 1});
  rig.serve(run_of(0, 1000));
  EXPECT_EQ(rig.serve(run_of(0, 777) + run_of(0, 50)), 777);
  EXPECT_EQ(rig.serve(run_of(0, 1000)), 999);
}

TEST(PrefixCache, TheOnlySlotAndTheLastPageAreTakenOver) {
  Rig rig({.num_slots = 1, .num_pages = 2, .slot_bytes = 1, .page_bytes = 1});
  rig.serve(run_of(0, 100));
  EXPECT_EQ(rig.serve(run_of(0, 128)), 100);
  EXPECT_TRUE(rig.num_transfers.empty());
}

TEST(PrefixCache, AToolLoopEvictsItsOwnOldSnapshotsBeforeItsQuestionOrAnothersNewest) {
  Rig rig(with_slots(6));
  const Tokens idle = run_of(50000, 100);
  rig.serve(idle);
  Tokens loop = run_of(0, 150);
  rig.serve(loop, {{100, kShared}, {120, kQuestion}});
  for (int step = 0; step < 30; ++step) {
    const int before = static_cast<int>(loop.size());
    loop = loop + run_of(before, 500);
    EXPECT_EQ(rig.serve(loop, {{before + 400, kTurn}}), before);
  }
  EXPECT_EQ(rig.resumable(run_of(0, 121)), 120);
  EXPECT_EQ(rig.resumable(run_of(0, 101)), 100);
  EXPECT_EQ(rig.resumable(idle), 100);
}

TEST(PrefixCache, RepliesThatCameBackChangedAreEvictedBeforeAnothersNewest) {
  Rig rig(with_slots(7));
  const Tokens idle = run_of(50000, 120);
  rig.serve(idle, {{100, kQuestion}});
  Tokens history;
  for (int turn = 0; turn < 20; ++turn) {
    const int before = static_cast<int>(history.size());
    history = history + run_of(before, 500);
    const Tokens reasoning = run_of(60000, 300);
    EXPECT_EQ(rig.serve(history + reasoning, {{before + 500, kQuestion}}), before);
  }
  EXPECT_EQ(rig.resumable(idle), 120);
}

TEST(PrefixCache, QuestionsOnTheSideLeaveAReplyTheNewestOfItsConversation) {
  for (const int num_sides : {1, 3}) {
    Rig rig(with_slots(6));
    const Tokens parent = run_of(0, 5100);
    rig.serve(parent, {{5000, kQuestion}});
    for (int side = 1; side <= num_sides; ++side) {
      rig.serve(run_of(0, 5000) + run_of(60000, 100) + run_of(10000 * side, 20), {{5100, kFork}});
    }
    for (int i = 1; i <= 10; ++i) rig.serve(run_of(100000 * i, 20));
    EXPECT_EQ(rig.resumable(parent), 5100);
  }
}

TEST(PrefixCache, ShortPromptsDoNotEvictALongOneUntilItIsOld) {
  Rig rig(with_slots(3));
  rig.serve(run_of(0, 2000));
  for (int i = 1; i < 400; ++i) {
    rig.serve(run_of(10000 * i, 20));
    if (i == 50) {
      EXPECT_EQ(rig.resumable(run_of(0, 2000)), 2000);
      EXPECT_FALSE(rig.cache.was_evicted(run_of(0, 2100), 1));
    }
  }
  EXPECT_EQ(rig.resumable(run_of(0, 2000)), 0);
  EXPECT_TRUE(rig.cache.was_evicted(run_of(0, 2100), 1));
}

TEST(PrefixCache, AConversationSpillsAndComesBackButFreshPromptsNeverSpill) {
  Rig rig({4, 40, 50, 1, true, 4, 100});
  const auto flood = [&](TokenId first) {
    for (int i = 0; i < 50; ++i) rig.serve(run_of(first + 2000 * i, 1024), {{1023, kPromptEnd}});
  };
  flood(100000);
  EXPECT_EQ(rig.num_transfers[Transfer::kToHost], 0);

  rig.serve(run_of(0, 1000));
  rig.serve(run_of(0, 2000));
  flood(300000);
  for (int i = 0; i < 500; ++i) rig.serve(run_of(500000 + 100 * i, 20));
  EXPECT_EQ(rig.serve(run_of(0, 2100)), 2000);
  EXPECT_EQ(rig.num_transfers[Transfer::kFromHost], 1 + pages_for(2000));
}

TEST(PrefixCache, WhenOffItKeepsNothing) {
  Rig rig({4, 40, 50, 1, false});
  rig.serve(run_of(0, 1000));
  EXPECT_EQ(rig.cache.num_used(), 0);
}

TEST(PrefixCache, AnyMixResumesTheRightContentsStaysInBudgetAndLeaksNothing) {
  int num_resumed = 0;
  int num_fetched = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
    CacheSizes sizes{1 + below(8), 16 + below(40), seed % 3 == 0 ? 0U : 5U, 1};
    if (seed % 2 == 0) {
      sizes.num_host_slots = below(5);
      sizes.num_host_pages = below(80);
    } else {
      sizes.max_idle_bytes = below(80);
    }
    Rig rig(sizes);
    std::vector<Tokens> past = {{}};
    std::vector<Rig::Running> running;
    for (int i = 0; i < 200 && !HasFailure(); ++i) {
      Tokens tokens = past[past.size() - 1 - below(std::min<size_t>(past.size(), 8))];
      if (below(3) == 0 || tokens.size() > 650)
        tokens.resize(below(std::min<size_t>(tokens.size(), 650) + 1));
      tokens = tokens + run_of(below(3), 1 + below(350));
      std::map<int, SnapshotKind> points;
      for (int j = below(3); j > 0; --j) points[below(tokens.size())] = static_cast<SnapshotKind>(below(7));
      if (const auto started = rig.start(tokens, points)) {
        num_resumed += started->resumed > 0 ? 1 : 0;
        running.push_back(*started);
        past.push_back(tokens);
      } else {
        ASSERT_FALSE(running.empty()) << "whatever is only cached gives way";
      }
      while (!running.empty() && below(3) > 0) {
        const auto chosen = running.begin() + below(running.size());
        rig.finish(*chosen);
        running.erase(chosen);
        ASSERT_LE(rig.cache.idle_bytes(), sizes.max_idle_bytes);
      }
    }
    for (Rig::Running& each : running) rig.finish(each);
    rig.cache.clear();
    EXPECT_EQ(rig.cache.num_used(), 0);
    num_fetched += rig.num_transfers[Transfer::kFromHost];
  }
  EXPECT_GT(num_resumed, 3000);
  EXPECT_GT(num_fetched, 300);
}

}  // namespace
}  // namespace qwick
