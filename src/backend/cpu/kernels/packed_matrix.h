#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels/tile.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// A panel, and which of its matrix's outputs it gives. Only a segment's last may have fewer than kPanelWidth.
struct MatrixPanel : Panel {
  int first_output = 0;
  int num_outputs = 0;
};

// Weights in panels, at their stored width.
class PackedMatrix : public Matrix {
 public:
  PackedMatrix(const StoredMatrix& stored, ThreadPool& pool);

  int columns() const { return columns_; }
  int num_panels() const { return num_panels_; }
  Depths depths() const { return depths_; }
  MatrixPanel panel(int index) const;

  void decode_row(int row, float* out) const;

 private:
  // Consecutive rows in one format.
  struct Segment {
    WeightFormat format = WeightFormat::kBf16;
    int first_row = 0;
    int num_rows = 0;
    int first_panel = 0;
    Buffer<std::byte> values;
    std::vector<float> scales;  // [num_rows / kFp8Block, columns / kFp8Block]
  };

  void pack(const StoredMatrix& stored, Segment& segment, ThreadPool& pool) const;

  int columns_;
  int num_panels_ = 0;
  Depths depths_ = 0;
  std::vector<Segment> segments_;
};

HWY_INLINE MatrixPanel PackedMatrix::panel(int index) const {
  const Segment& segment = *(std::ranges::upper_bound(segments_, index, {}, &Segment::first_panel) - 1);
  const int row = (index - segment.first_panel) * kPanelWidth;
  const std::byte* values = segment.values.data() + row * (columns_ * value_bytes(segment.format));
  const float* scales =
      segment.scales.empty() ? nullptr : &segment.scales[row / kFp8Block * (columns_ / kFp8Block)];
  return {{segment.format, values, scales},
          segment.first_row + row,
          std::min(segment.num_rows - row, kPanelWidth)};
}

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
