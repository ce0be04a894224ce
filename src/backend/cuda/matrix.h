#pragma once

// Weight matrices on the card: row-major, at their stored width.

#include <cuda.h>

#include <array>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/gpu.h"

namespace qwick {
class ThreadPool;
}

namespace qwick::cuda {

// Products read weights in strips of this many bytes of each row.
constexpr int kStripBytes = 128;

// Rows in one format, as a kernel sees them.
struct Weights {
  const uint8_t* values = nullptr;
  const float* scales = nullptr;  // FP8 only: one for each strip of each kFp8Block rows
  WeightFormat format = WeightFormat::kBf16;
  int rows = 0;
  int row_bytes = 0;

  constexpr int num_strips() const { return row_bytes / kStripBytes; }
  constexpr int strip_columns() const {
    return format == WeightFormat::kFp8Block ? kStripBytes : kStripBytes / 2;
  }
  constexpr int columns() const { return num_strips() * strip_columns(); }
  constexpr const uint8_t* at(int row, int strip) const {
    return values + static_cast<size_t>(row) * row_bytes + strip * kStripBytes;
  }
  constexpr const float* scale_at(int row, int strip) const {
    return scales + static_cast<unsigned>(row) / kFp8Block * num_strips() + strip;
  }
};

// Rows that Hopper's copy engine fetches at once, for a wide and for a narrow tile of a product.
constexpr int kWideBoxRows = 128;
constexpr int kNarrowBoxRows = 32;

struct Segment {
  CUtensorMap wide_boxes{};
  CUtensorMap narrow_boxes{};
  Weights weights;
  int first_row = 0;  // within the matrix
};

struct CudaMatrix : Matrix {
  std::vector<Segment> segments;
  DeviceBytes memory;
};

// Describes [rows, row_bytes] memory to the copy engine, in swizzled boxes of [box_rows, kStripBytes].
CUtensorMap describe_boxes(const void* memory, size_t rows, int row_bytes, int box_rows);

void fill_random(const Gpu& gpu, const StoredRows& rows, std::byte* values);

// Brings matrices to the card: threads fill one pinned buffer while the other is sent.
class MatrixLoader {
 public:
  explicit MatrixLoader(const Gpu& gpu);
  ~MatrixLoader();

  std::unique_ptr<CudaMatrix> load(const StoredMatrix& stored);

 private:
  struct Piece {
    const StoredRows* part;
    int first_row;
    int num_rows;
    size_t offset;  // in the buffer
  };

  void send_values(const StoredMatrix& segment, std::byte* values);
  void send_pieces(std::byte* destination, size_t bytes);

  const Gpu& gpu_;
  std::unique_ptr<ThreadPool> threads_;
  std::array<PinnedBytes, 2> buffers_;
  std::array<Event, 2> sent_;
  int next_buffer_ = 0;
  std::vector<Piece> pieces_;
};

}  // namespace qwick::cuda
