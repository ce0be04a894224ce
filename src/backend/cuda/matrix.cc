#include "backend/cuda/matrix.h"

#include <cudaTypedefs.h>

#include <algorithm>

#include "base/error.h"
#include "base/host_limits.h"
#include "base/thread_pool.h"

namespace qwick::cuda {
namespace {

constexpr size_t kBufferBytes = size_t{64} << 20;
constexpr size_t kPieceBytes = size_t{4} << 20;

}  // namespace

CUtensorMap describe_boxes(const void* memory, size_t rows, int row_bytes, int box_rows) {
  // Looked up at run time, so that the module loads where the driver is missing and can say so.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault),
          "finding its copy engine");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(row_bytes), rows};
  const cuuint32_t box[] = {kStripBytes, static_cast<cuuint32_t>(box_rows)};
  const cuuint32_t steps[] = {1, 1};
  CUtensorMap map{};
  const CUresult status = encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2, const_cast<void*>(memory), sizes,
                                 sizes, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error("the GPU cannot address {} rows of {} bytes (driver error {})", rows, row_bytes,
                static_cast<int>(status));
  }
  return map;
}

MatrixLoader::MatrixLoader(const Gpu& gpu) : gpu_(gpu) {}

MatrixLoader::~MatrixLoader() { cudaStreamSynchronize(gpu_.stream); }

std::unique_ptr<CudaMatrix> MatrixLoader::load(const StoredMatrix& stored) {
  const std::vector<StoredMatrix> segments = stored.segments();
  auto matrix = std::make_unique<CudaMatrix>();
  matrix->memory = allocate(stored.bytes() + 2 * segments.size() * Arena::kAlignment);
  Arena arena(matrix->memory.get());
  int first_row = 0;
  for (const StoredMatrix& segment : segments) {
    const StoredRows& first_part = segment.parts.front();
    auto* values = arena.take<std::byte>(segment.rows() * first_part.row_bytes());
    send_values(segment, values);

    std::vector<float> scales;
    for (const StoredRows& part : segment.parts) {
      scales.resize(scales.size() + part.num_scales());
      part.copy_scales(std::span(scales).last(part.num_scales()));
    }
    auto* device_scales = arena.take<float>(scales.size());
    check(cudaMemcpyAsync(device_scales, scales.data(), std::span(scales).size_bytes(),
                          cudaMemcpyHostToDevice, gpu_.stream),
          "loading weights");

    Segment& loaded = matrix->segments.emplace_back();
    loaded.weights = {reinterpret_cast<uint8_t*>(values), device_scales, first_part.format, segment.rows(),
                      static_cast<int>(first_part.row_bytes())};
    loaded.first_row = first_row;
    first_row += segment.rows();
    if (gpu_.is_hopper) {
      loaded.wide_boxes = describe_boxes(values, segment.rows(), loaded.weights.row_bytes, kWideBoxRows);
      loaded.narrow_boxes = describe_boxes(values, segment.rows(), loaded.weights.row_bytes, kNarrowBoxRows);
    }
  }
  return matrix;
}

void MatrixLoader::send_values(const StoredMatrix& segment, std::byte* values) {
  size_t gathered = 0;
  const auto send_gathered = [&] {
    if (gathered > 0) send_pieces(values, gathered);
    values += std::exchange(gathered, 0);
  };
  for (const StoredRows& part : segment.parts) {
    if (part.random) {
      send_gathered();
      fill_random(gpu_, part, values);
      values += part.rows * part.row_bytes();
      continue;
    }
    const int piece_rows = static_cast<int>(ceil_div(kPieceBytes, part.row_bytes()));
    for (int first = 0; first < part.rows; first += piece_rows) {
      const int count = std::min(piece_rows, part.rows - first);
      if (gathered + count * part.row_bytes() > kBufferBytes) send_gathered();
      pieces_.push_back({&part, first, count, gathered});
      gathered += count * part.row_bytes();
    }
  }
  send_gathered();
}

void MatrixLoader::send_pieces(std::byte* destination, size_t bytes) {
  if (!threads_) {
    threads_ = std::make_unique<ThreadPool>(std::min<int>(usable_cores(), kBufferBytes / kPieceBytes));
    for (PinnedBytes& buffer : buffers_) buffer = allocate_pinned(kBufferBytes);
    for (Event& event : sent_) event = make_event();
  }
  next_buffer_ ^= 1;
  std::byte* buffer = buffers_[next_buffer_].get();
  check(cudaEventSynchronize(sent_[next_buffer_].get()), "loading weights");
  threads_->for_each(static_cast<int>(pieces_.size()), [&](int index, int) {
    const Piece& piece = pieces_[index];
    piece.part->copy_values(piece.first_row, piece.num_rows, buffer + piece.offset);
  });
  pieces_.clear();
  check(cudaMemcpyAsync(destination, buffer, bytes, cudaMemcpyHostToDevice, gpu_.stream), "loading weights");
  check(cudaEventRecord(sent_[next_buffer_].get(), gpu_.stream), "loading weights");
}

}  // namespace qwick::cuda
