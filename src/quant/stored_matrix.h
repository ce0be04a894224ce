#pragma once

#include <optional>
#include <span>
#include <vector>

#include "quant/weight_format.h"

namespace qwick {

class MappedFile;

// Consecutive rows of a weight matrix in one format, as they lie in a file. A view: it owns nothing, and its
// pointers need not be aligned.
struct StoredRows {
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int columns = 0;
  const std::byte* values = nullptr;  // [rows, columns]
  const std::byte* scales = nullptr;  // FP8 only: [rows / kFp8Block, columns / kFp8Block]
  WeightFormat scale_format = WeightFormat::kF32;
  const MappedFile* file = nullptr;     // what holds `values`, if a file does
  std::optional<RandomWeights> random;  // replaces `values` and `scales`

  size_t row_bytes() const { return columns * value_bytes(format); }
  size_t num_scales() const;
  // What the rows take in memory at their stored width, with FP32 scales.
  size_t bytes() const { return rows * row_bytes() + num_scales() * sizeof(float); }

  // Rows [first, first + count). FP8 rows can be cut only between blocks.
  StoredRows slice(int first, int count) const;

  // Copies the stored bits of rows [first, first + count), then lets go of the file's pages, so that a loaded
  // model is never resident twice. Threads may call it at once.
  void copy_values(int first, int count, std::byte* out) const;
  void copy_scales(std::span<float> out) const;

  // All rows as FP32, scales applied.
  std::vector<float> decode() const;
};

// Parts of equal width, one below the other. Their formats may differ.
struct StoredMatrix {
  std::vector<StoredRows> parts;

  int rows() const;
  int columns() const { return parts.front().columns; }
  size_t bytes() const;
  std::vector<float> decode() const;

  // The matrix cut wherever its format changes: the segments of a fused stage.
  std::vector<StoredMatrix> segments() const;
};

}  // namespace qwick
