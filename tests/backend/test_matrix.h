#pragma once

#include <memory>
#include <vector>

#include "quant/stored_matrix.h"
#include "tests/backend/table.h"

namespace qwick::checks {

struct PartShape {
  WeightFormat format;
  int rows;
};

// Draws weights as a file would hold them, at odd addresses, and keeps their bytes. Values have a deviation
// near 1 / sqrt(columns). Scales differ by block or row, and some FP8 blocks are mostly subnormal.
class MatrixStore {
 public:
  explicit MatrixStore(uint64_t seed) : random_(seed) {}

  StoredMatrix draw(const std::vector<PartShape>& parts, int columns);
  StoredMatrix draw(WeightFormat format, int rows, int columns) { return draw({{format, rows}}, columns); }

  bool stays_mapped = false;

 private:
  std::byte* allocate(size_t bytes);

  Random random_;
  std::vector<std::unique_ptr<std::byte[]>> buffers_;
};

// The matrix as views of up to kFp8Block rows each.
std::vector<StoredRows> row_blocks(const StoredMatrix& matrix);

}  // namespace qwick::checks
