#include "backend/cpu/kernels/packed_matrix.h"

#include <atomic>
#include <cstring>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

// Copies rows [first, first + count) of the whole matrix, whichever parts hold them.
void copy_rows(const StoredMatrix& stored, int first, int count, std::byte* out) {
  int part_first = 0;
  for (const StoredRows& part : stored.parts) {
    const int begin = std::max(first, part_first);
    const int end = std::min(first + count, part_first + part.rows);
    if (begin < end)
      part.copy_values(begin - part_first, end - begin, out + (begin - first) * part.row_bytes());
    part_first += part.rows;
  }
}

// Turns kPanelWidth rows into a panel, in place.
template <typename Format>
void transpose(std::byte* panel, int columns, std::byte* spare) {
  constexpr size_t kValueBytes = sizeof(typename Format::Value);
  constexpr int kStripColumns = kCacheLineBytes / kValueBytes;
  std::memcpy(spare, panel, kValueBytes * kPanelWidth * columns);
  for (int strip = 0; strip < columns; strip += kStripColumns) {
    for (int output = 0; output < kPanelWidth; ++output) {
      const std::byte* from = spare + kValueBytes * (output * columns + strip);
      std::byte* to = panel + kValueBytes * panel_index<Format>(output, strip);
      HWY_UNROLL(16)
      for (int column = 0; column < kStripColumns; column += Format::kDepth) {
        std::memcpy(to + kValueBytes * kPanelWidth * column, from + kValueBytes * column,
                    kValueBytes * Format::kDepth);
      }
    }
  }
}

// Not every FP8 decoder knows NaN, so a block that holds one gets it as its scale.
void move_nans_to_scales(const std::byte* panel, std::span<float> scales) {
  const hn::ScalableTag<uint8_t> bytes;
  const auto* codes = reinterpret_cast<const uint8_t*>(panel);
  for (float& scale : scales) {
    auto largest = hn::Zero(bytes);
    for (const uint8_t* end = codes + kFp8Block * kPanelWidth; codes < end; codes += hn::Lanes(bytes)) {
      largest = hn::Max(largest, hn::Or(hn::LoadU(bytes, codes), hn::Set(bytes, 0x80)));
    }
    if (hn::ReduceMax(bytes, largest) == 0xff) std::atomic_ref<float>(scale).store(NAN);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const StoredMatrix& stored, ThreadPool& pool) : columns_(stored.columns()) {
  int num_rows = 0;
  for (const StoredMatrix& run : stored.segments()) {
    const WeightFormat format = run.parts.front().format;
    if (format == WeightFormat::kF32) throw Error("F32 matrices are not supported");
    pack(run, segments_.emplace_back(Segment{format, num_rows, run.rows(), num_panels_}), pool);
    num_rows += run.rows();
    num_panels_ += ceil_div(run.rows(), kPanelWidth);
    depths_ |= depth_of(format);
  }
}

void PackedMatrix::pack(const StoredMatrix& stored, Segment& segment, ThreadPool& pool) const {
  for (const StoredRows& part : stored.parts) {
    segment.scales.resize(segment.scales.size() + part.num_scales());
    part.copy_scales(std::span(segment.scales).last(part.num_scales()));
  }
  const size_t panel_bytes = kPanelWidth * stored.parts.front().row_bytes();
  const int num_panels = ceil_div(segment.num_rows, kPanelWidth);
  segment.values = Buffer<std::byte>(num_panels * panel_bytes);
  const Buffer<std::byte> spare(pool.num_threads() * panel_bytes, Paging::kSmall);

  // Large pieces, since each lets go of the file's pages around it, which its neighbours then map again.
  constexpr size_t kPieceBytes = size_t{4} << 20;
  const int piece_panels =
      std::min<int>(ceil_div(kPieceBytes, panel_bytes), ceil_div(num_panels, pool.num_threads()));
  pool.for_each(ceil_div(num_panels, piece_panels), [&](int piece, int thread) HWY_ATTR {
    const int first = piece * piece_panels;
    const int end = std::min(first + piece_panels, num_panels);
    copy_rows(stored, first * kPanelWidth, (end - first) * kPanelWidth,
              segment.values.data() + first * panel_bytes);
    for (int index = first; index < end; ++index) {
      std::byte* panel = segment.values.data() + index * panel_bytes;
      visit_format(segment.format, [&]<typename Format>(Format) {
        transpose<Format>(panel, columns_, spare.data() + thread * panel_bytes);
      });
      if (segment.format == WeightFormat::kFp8Block) {
        const size_t row_scales = columns_ / kFp8Block;
        move_nans_to_scales(
            panel,
            std::span(segment.scales).subspan(index * kPanelWidth / kFp8Block * row_scales, row_scales));
      }
    }
  });
}

void PackedMatrix::decode_row(int row, float* out) const {
  const Segment& segment = *(std::ranges::upper_bound(segments_, row, {}, &Segment::first_row) - 1);
  const MatrixPanel holder = panel(segment.first_panel + (row - segment.first_row) / kPanelWidth);
  visit_format(holder.format, [&]<typename Format>(Format) {
    const auto* values = reinterpret_cast<const typename Format::Value*>(holder.values);
    for (int column = 0; column < columns_; ++column) {
      out[column] = Format::to_float(values[panel_index<Format>(row - holder.first_output, column)]);
      if constexpr (Format::kHasScales) out[column] *= holder.scales[column / kFp8Block];
    }
  });
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
