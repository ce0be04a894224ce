#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/extensions.h"
#include "backend/cpu/kernels/tile.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// A panel, and which of its matrix's outputs it gives. Only a segment's last may have fewer than kPanelWidth.
struct MatrixPanel : Panel {
  int first_output = 0;
  int num_outputs = 0;
  const float* output_scales = nullptr;  // [kPanelWidth], if the format has row scales
};

// Weights in panels, at their stored width.
class PackedMatrix : public Matrix {
 public:
  PackedMatrix(const StoredMatrix& stored, Extensions extensions, ThreadPool& pool);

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
    // Block FP8: [num_rows / kFp8Block, columns / kFp8Block]. Row scales: one for each output of the panels.
    std::vector<float> scales;
  };

  void pack(const StoredMatrix& stored, Segment& segment, ThreadPool& pool) const;

  int columns_;
  bool has_byte_dot_;
  int num_panels_ = 0;
  Depths depths_ = 0;
  std::vector<Segment> segments_;
};

HWY_INLINE MatrixPanel PackedMatrix::panel(int index) const {
  const Segment& segment = *(std::ranges::upper_bound(segments_, index, {}, &Segment::first_panel) - 1);
  const int row = (index - segment.first_panel) * kPanelWidth;
  const std::byte* values = segment.values.data() + row / kPanelWidth * panel_bytes(segment.format, columns_);
  const float* block_scales = segment.format == WeightFormat::kFp8Block
                                  ? &segment.scales[row / kFp8Block * (columns_ / kFp8Block)]
                                  : nullptr;
  return {{segment.format, values, block_scales, has_byte_dot_},
          segment.first_row + row,
          std::min(segment.num_rows - row, kPanelWidth),
          has_row_scales(segment.format) ? &segment.scales[row] : nullptr};
}

inline const PackedMatrix& packed(const Matrix& matrix) { return static_cast<const PackedMatrix&>(matrix); }

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
