// The GPU's layout of the integer formats is constexpr, so it is checked on machines without one too.

#include <gtest/gtest.h>

#include "backend/cuda/integer_fields.h"
#include "quant/codebooks.h"
#include "quant/stored_matrix.h"

namespace qwick::cuda::packed {
namespace {

TEST(PackedLayout, KeepsEveryWeightInTheBytesThatTheFileTakes) {
  const Codebooks index_books = index_codebooks();
  const auto points = list_points(kCodebooks);
  for (int index = 0; index < kNumWeightFormats; ++index) {
    const auto format = static_cast<WeightFormat>(index);
    if (!is_packed(format)) continue;
    SCOPED_TRACE(format_name(format));
    const StoredRows rows{
        .format = format, .rows = kRows, .columns = kColumns, .random = RandomWeights{1, 0.02F}};
    std::vector<std::byte> stored(kRows * rows.row_bytes());
    rows.copy_values(0, kRows, stored.data());
    ASSERT_EQ(layout_of(format).block_bytes(), stored.size());

    std::vector<uint32_t> block(stored.size() / sizeof(uint32_t));
    for (int row = 0; row < kRows; ++row) {
      for (int column = 0; column < kColumns; column += kRunValues) {
        pack_run(format, reinterpret_cast<const uint8_t*>(&stored[row * rows.row_bytes()]), row, column,
                 index_books, [&](int word, uint32_t bits) { block.at(word) |= bits; });
      }
    }
    const float row_scale = has_row_scales(format) ? RandomWeights{1, 0.02F}.row_scale(format) : 1;
    std::vector<float> unpacked;
    for (int i = 0; i < kRows * kColumns; i += 4) {
      for (const float weight :
           unpack_four(format, block.data(), i / kColumns, i % kColumns, points.data())) {
        unpacked.push_back(weight * row_scale);
      }
    }
    EXPECT_EQ(unpacked, rows.decode());
  }
}

}  // namespace
}  // namespace qwick::cuda::packed
