#include "chat/recent_media.h"

#include <gtest/gtest.h>

namespace qwick {
namespace {

// The names of those that it holds. This uses them, in that order.
std::string list_kept(RecentMedia& recent) {
  std::string names;
  for (uint8_t name = 'a'; name <= 'z'; ++name) {
    if (recent.find({name}, 2)) names += static_cast<char>(name);
  }
  return names;
}

TEST(RecentMedia, DropsTheLongestUnusedToKeepWithinItsLimits) {
  RecentMedia recent(/*max_bytes=*/100, /*max_count=*/3);
  const auto keep = [&](uint8_t name, size_t bytes) { recent.keep({name}, {.file_bytes = bytes}, 1); };
  keep('a', 40);
  keep('b', 40);
  keep('b', 50);
  keep('z', 101);
  EXPECT_EQ(list_kept(recent), "ab");
  recent.find({'a'}, 2);
  keep('c', 20);
  EXPECT_EQ(list_kept(recent), "ac");
  keep('d', 1);
  keep('e', 1);
  EXPECT_EQ(list_kept(recent), "cde");
}

}  // namespace
}  // namespace qwick
