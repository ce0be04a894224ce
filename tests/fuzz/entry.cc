// libFuzzer's way into the harness that QWICK_HARNESS names.

#include <spdlog/spdlog.h>

#include "tests/fuzz/harness.h"

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, size_t size) {
  spdlog::set_level(spdlog::level::off);
  try {
    qwick::fuzz::QWICK_HARNESS({bytes, size});
  } catch (const qwick::Error&) {  // NOLINT(bugprone-empty-catch): a refusal is a right answer
  }
  return 0;
}
