#include <gtest/gtest.h>

#include "base/error.h"
#include "quant/stored_matrix.h"

namespace qwick {
namespace {

constexpr int kRows = 2 * kFp8Block;
constexpr int kColumns = 1024;

// Random weights with scales that all differ, laid out as a file would hold them.
struct StoredWeights {
  explicit StoredWeights(WeightFormat format)
      : rows{format, kRows, kColumns}, values(kRows * rows.row_bytes()) {
    StoredRows{.format = format, .rows = kRows, .columns = kColumns, .random = {{7, 0.02F}}}.copy_values(
        0, kRows, values.data());
    for (size_t i = 0; i < rows.num_scales(); ++i) scales.push_back(1 + static_cast<float>(i));
    rows.values = values.data();
    rows.scales = reinterpret_cast<const std::byte*>(scales.data());
  }

  StoredRows rows;
  std::vector<std::byte> values;
  std::vector<float> scales;
};

std::vector<float> columns_of(const StoredRows& rows, Runs runs) {
  const std::vector<float> whole = rows.decode();
  std::vector<float> cut;
  for (int row = 0; row < rows.rows; ++row) {
    for (int run = 0; run < runs.count; ++run) {
      const auto first = whole.begin() + row * kColumns + runs.first + run * runs.period;
      cut.insert(cut.end(), first, first + runs.length);
    }
  }
  return cut;
}

TEST(ColumnCuts, HoldTheSameValuesInEveryFormat) {
  for (int index = 0; index < kNumWeightFormats; ++index) {
    const StoredWeights weights(WeightFormat{index});
    const StoredRows& whole = weights.rows;
    for (const Runs runs : {Runs{512, 256}, Runs{256, 256, 512, 2}, Runs{128, 128, 256, 4}}) {
      SCOPED_TRACE(testing::Message() << format_name(whole.format) << " in runs of " << runs.length);
      const StoredRows cut = whole.cut_columns(runs);
      EXPECT_EQ(cut.format,
                runs.length < format_info(whole.format).block_values ? WeightFormat::kF32 : whole.format);
      EXPECT_TRUE(cut.decode() == columns_of(whole, runs));
      EXPECT_TRUE(cut.slice(kFp8Block, kFp8Block).decode() ==
                  columns_of(whole.slice(kFp8Block, kFp8Block), runs));
    }
  }
}

TEST(ColumnCuts, AreRoundedToBlocksAsTheWholeIs) {
  const StoredWeights weights(WeightFormat::kBf16);
  const StoredRows rounded = weights.rows.rounded_to(WeightFormat::kFp8Block);
  EXPECT_TRUE(rounded.cut_columns({384, 256}).decode() == columns_of(rounded, {384, 256}));
}

TEST(ColumnCuts, CannotSplitBlocksOfFp8) {
  EXPECT_THROW(StoredWeights(WeightFormat::kFp8Block).rows.cut_columns({64, 64}), Error);
}

}  // namespace
}  // namespace qwick
