#include "base/progress_bar.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <thread>

namespace qwick {
namespace {

// What a job that is half done writes to `writer`, as read from `reader`. Closes both.
std::string watch(int reader, int writer) {
  std::FILE* out = fdopen(writer, "w");
  {
    ProgressBar bar("weights", 4'000'000'000, 1'000'000'000, out);
    std::this_thread::sleep_for(std::chrono::milliseconds(210));
    bar.advance(1'000'000'000);
  }
  std::fclose(out);
  std::string text;
  for (char letter = 0; read(reader, &letter, 1) == 1;) text += letter;
  close(reader);
  return text;
}

TEST(ProgressBar, IsDrawnOnATerminalAndThenWiped) {
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  ASSERT_EQ(unlockpt(terminal), 0);
  const std::string text = watch(terminal, open(ptsname(terminal), O_WRONLY | O_NOCTTY));
  EXPECT_THAT(text, testing::HasSubstr("weights [##########          ]  50% of 4.00 GB, "));
  EXPECT_THAT(text, testing::EndsWith("\r\033[K"));
}

TEST(ProgressBar, StaysOutOfAPipe) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(watch(ends[0], ends[1]), "");
}

}  // namespace
}  // namespace qwick
