#include "tests/backend/test_matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "quant/random_blocks.h"

namespace qwick::checks {
namespace {

// The stores are the low bytes of a wider number, which holds on little-endian machines, as the files do.
void draw_values(const StoredRows& block, Random random) {
  const float deviation = 1 / std::sqrt(static_cast<float>(block.columns));
  auto* values = const_cast<std::byte*>(block.values);
  const size_t count = static_cast<size_t>(block.rows) * block.columns;
  float stored_deviation = blocks::unit_place(WeightFormat::kInt8Row).deviation;
  if (is_fp8(block.format)) {
    stored_deviation = random.below(8) == 0 ? 0x1p-6F : kFp8Max / 3.5F;
    for (size_t i = 0; i < count; ++i)
      values[i] = std::byte{float_to_fp8(random.normal(0, stored_deviation))};
  } else {
    const StoredRows drawn{.format = block.format,
                           .rows = block.rows,
                           .columns = block.columns,
                           .random = {{random.bits(), deviation}}};
    drawn.copy_values(0, block.rows, values);
  }

  const size_t scale_bytes = value_bytes(block.scale_format);
  for (size_t i = 0; i < block.num_scales(); ++i) {
    const float scale = deviation / stored_deviation * std::exp2(random.uniform(-1.25F, 0.75F));
    const uint32_t bits = scale_bytes == 4 ? std::bit_cast<uint32_t>(scale) : float_to_bf16(scale);
    std::memcpy(const_cast<std::byte*>(block.scales) + i * scale_bytes, &bits, scale_bytes);
  }
}

}  // namespace

std::byte* MatrixStore::allocate(size_t bytes) {
  return buffers_.emplace_back(std::make_unique_for_overwrite<std::byte[]>(bytes + 1)).get() + 1;
}

StoredMatrix MatrixStore::draw(const std::vector<PartShape>& parts, int columns) {
  StoredMatrix matrix;
  for (const auto [format, rows] : parts) {
    StoredRows part{.format = format, .rows = rows, .columns = columns, .stays_mapped = stays_mapped};
    part.values = allocate(rows * part.row_bytes());
    if (part.num_scales() > 0) {
      part.scale_format = random_.below(2) == 0 ? WeightFormat::kF32 : WeightFormat::kBf16;
      part.scales = allocate(part.num_scales() * value_bytes(part.scale_format));
    }
    matrix.parts.push_back(part);
  }
  const std::vector<StoredRows> blocks = row_blocks(matrix);
  const uint64_t seed = random_.bits();
  parallel_for(blocks.size(), [&](int i) { draw_values(blocks[i], Random(random_bits(seed, i))); });
  return matrix;
}

std::vector<StoredRows> row_blocks(const StoredMatrix& matrix) {
  std::vector<StoredRows> blocks;
  for (const StoredRows& part : matrix.parts) {
    if (part.random) {
      blocks.push_back(part);  // a slice would be drawn anew
      continue;
    }
    for (int first = 0; first < part.rows; first += kFp8Block) {
      blocks.push_back(part.slice(first, std::min(kFp8Block, part.rows - first)));
    }
  }
  return blocks;
}

}  // namespace qwick::checks
