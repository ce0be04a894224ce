#include "cache/cache_space.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <set>

namespace qwick {
namespace {

std::vector<int32_t> pages_of(const CacheSpace& space, int32_t slot) {
  return {space.pages(slot).begin(), space.pages(slot).end()};
}

TEST(CacheSpace, ReusesWhatWasFreedInItsOrderBeforeAnythingFresh) {
  CacheSpace space(4, 100);
  ASSERT_EQ(space.open(3 * kPageTokens, 0), 0);
  ASSERT_EQ(space.open(1, 0), 1);
  space.close(0);
  ASSERT_EQ(space.open(3 * kPageTokens + 1, 0), 0);
  EXPECT_EQ(pages_of(space, 0), (std::vector{0, 1, 2, 4}));
  EXPECT_EQ(pages_of(space, 1), std::vector{3});
}

TEST(CacheSpace, TakesNothingWhenItRefuses) {
  CacheSpace space(2, 3);
  EXPECT_EQ(space.open(3 * kPageTokens + 1, 0), std::nullopt);
  EXPECT_EQ(space.open(2 * kPageTokens, 2), std::nullopt);
  ASSERT_EQ(space.open(kPageTokens, 2), 0);
  EXPECT_FALSE(space.grow(0, 3 * kPageTokens + 1));
  EXPECT_EQ(space.num_free_pages(), 2);
  ASSERT_EQ(space.open(1, 0), 1);
  EXPECT_EQ(space.open(1, 0), std::nullopt);
  EXPECT_EQ(space.num_free_pages(), 1);
}

TEST(CacheSpace, NeverSharesOrLosesAPageAndStaysBelowItsPeak) {
  constexpr int kSlots = 6;
  constexpr int kPages = 40;
  CacheSpace space(kSlots, kPages);
  std::mt19937 random(1);
  std::map<int32_t, int> lengths;
  size_t peak = 0;
  for (int i = 0; i < 5000; ++i) {
    const int num_tokens = 1 + static_cast<int>(random() % (1 + i / 5));
    const auto chosen = lengths.find(static_cast<int32_t>(random() % kSlots));
    if (chosen == lengths.end()) {
      if (const auto slot = space.open(num_tokens, 0)) {
        ASSERT_TRUE(lengths.emplace(*slot, num_tokens).second);
      }
    } else if (random() % 2 == 0) {
      space.close(chosen->first);
      lengths.erase(chosen);
    } else if (space.grow(chosen->first, chosen->second + num_tokens)) {
      chosen->second += num_tokens;
    }

    std::set<int32_t> held;
    for (const auto& [slot, length] : lengths) {
      ASSERT_EQ(space.pages(slot).size(), pages_for(length));
      for (const int32_t page : space.pages(slot)) ASSERT_TRUE(held.insert(page).second);
    }
    peak = std::max(peak, held.size());
    ASSERT_EQ(held.size() + space.num_free_pages(), kPages);
    ASSERT_EQ(lengths.size() + space.num_free_slots(), kSlots);
    ASSERT_TRUE(held.lower_bound(static_cast<int32_t>(peak)) == held.end());
  }
}

}  // namespace
}  // namespace qwick
