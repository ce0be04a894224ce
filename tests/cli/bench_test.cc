#include <gtest/gtest.h>

#include "checkpoint/checkpoint.h"
#include "cli/bench_rows.h"

namespace qwick {
namespace {

// Adds `count` arrivals of `tokens_each` tokens, `gap` seconds apart.
Trace then(Trace trace, int count, double gap, int tokens_each = 1) {
  for (int i = 0; i < count; ++i) {
    const Arrival last = trace.empty() ? Arrival() : trace.back();
    trace.push_back({last.seconds + gap, last.num_tokens + tokens_each});
  }
  return trace;
}

TEST(BenchRows, AStepLeavesOutOthersPrefillAndTheEmptyingBatch) {
  const Trace early = then(then({}, 5, 16), 20, 2);
  const Trace late = then(then(then({}, 1, 80), 20, 2), 4, 1);
  const std::vector traces = {early, late};
  EXPECT_EQ(measured_seconds(Metric::kDecodeStep, traces), 2);
  EXPECT_EQ(measured_seconds(Metric::kOutputRate, traces), 124);
  EXPECT_EQ(measured_seconds(Metric::kFirstToken, {&early, 1}), 16);
}

TEST(BenchRows, AStepCountsTokensAndNotChunks) {
  EXPECT_EQ(measured_seconds(Metric::kDecodeRate, std::vector<Trace>{then({}, 10, 6, 3)}), 2);
}

TEST(BenchRows, RequestsThatTookTurnsHaveNoStep) {
  const std::vector traces = {then({}, 20, 1), then(then({}, 1, 21), 19, 1)};
  EXPECT_EQ(measured_seconds(Metric::kDecodeStep, traces), std::nullopt);
}

TEST(BenchRows, FiguresAreInTheirUnits) {
  const Batch batch{8, 512, 100};
  EXPECT_EQ(figure_of(Metric::kDecodeRate, batch, 0.5), 16);
  EXPECT_EQ(figure_of(Metric::kDecodeStep, batch, 0.5), 500);
  EXPECT_EQ(figure_of(Metric::kPrefillRate, batch, 0.5), 1024);
  EXPECT_EQ(figure_of(Metric::kOutputRate, batch, 0.5), 1600);
  EXPECT_EQ(median({9, 1, 2}), 2);
  EXPECT_EQ(median({9, 1, 2, 4}), 3);
}

TEST(BenchRows, ARoundEndsAtEachTokenThatIsNoAcceptedDraft) {
  Trace trace = then({}, 10, 6, 3);
  for (Arrival& arrival : trace) arrival.num_accepted = arrival.num_tokens / 3 * 2;
  EXPECT_EQ(measured_seconds(Metric::kRound, {&trace, 1}), 6);
  EXPECT_EQ(measured_seconds(Metric::kDecodeStep, {&trace, 1}), 2);
}

// At one byte and one operation a second, times are counts.
TEST(MachineLimits, CountTheBytesAndOperationsOfRealModels) {
  const Checkpoint experts("tests/data/models/Qwen3.5-35B-A3B-FP8", LoadFormat::kDummy);
  const MachineLimits reading(experts.config(), experts.tensors(), {1, 1e30, 1e30});
  EXPECT_NEAR(reading.decode_seconds(1, 0), 3.56e9, 0.05e9);
  // Ten attention layers, each with two heads of 256 BF16 keys and as many values.
  EXPECT_NEAR(reading.decode_seconds(1, 1000) - reading.decode_seconds(1, 0), 1000 * 10 * 2048, 1);
  EXPECT_NEAR(reading.experts_reached(8), 57, 0.5);
  EXPECT_NEAR(reading.experts_reached(32), 163, 0.5);

  // Its card gives 0.44 billion weights outside the embedding. It has 28 layers with 16 heads of 128.
  const Checkpoint dense("tests/data/models/Qwen3-0.6B", LoadFormat::kDummy);
  const MachineLimits computing(dense.config(), dense.tensors(), {1e30, 1, 1e30});
  EXPECT_NEAR(computing.prefill_seconds(8192) / 8192, 2 * 0.44e9 + 4 * 4096.0 * 28 * 16 * 128, 0.01e9);
  EXPECT_EQ(computing.experts_reached(8), 0);
}

}  // namespace
}  // namespace qwick
