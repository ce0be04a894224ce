// Brings stored rows into the form in which the card keeps them.

#include "backend/cuda/integer_fields.h"
#include "backend/cuda/kernel.cuh"
#include "backend/cuda/matrix.h"

namespace qwick::cuda {
namespace {

constexpr int kBlockRuns = packed::kColumns / kRunValues;
constexpr int kThreads = packed::kRows * kBlockRuns;
constexpr int kMostBlockWords = packed::layout_of(WeightFormat::kInt8Group32).block_bytes() / 4;

__device__ constexpr Codebooks kIndexCodebooks = packed::index_codebooks();

// Block (panel, strip) makes a packed block, with a thread for each run.
__global__ void __launch_bounds__(kThreads)
    pack_kernel(Rows<const uint8_t> stored, int first_row, int num_rows, Weights weights) {
  __shared__ uint32_t words[kMostBlockWords];
  const int num_words = weights.block_bytes / 4;
  for (int i = threadIdx.x; i < num_words; i += kThreads) words[i] = 0;
  __syncthreads();
  const int panel_row = blockIdx.x * packed::kRows;
  const int row = panel_row + threadIdx.x / kBlockRuns;
  const int column = blockIdx.y * packed::kColumns + threadIdx.x % kBlockRuns * kRunValues;
  if (row < num_rows && column < weights.columns()) {
    packed::pack_run(weights.format, stored[row], row, column, kIndexCodebooks,
                     [&](int word, uint32_t bits) { atomicOr(words + word, bits); });
  }
  __syncthreads();
  auto* block = const_cast<uint8_t*>(weights.block_at(first_row + panel_row, blockIdx.y));
  for (int i = threadIdx.x; i < num_words; i += kThreads) store_as(block + 4 * i, words[i]);
}

__global__ void narrow_kernel(Rows<const float> stored, int first_row, Weights weights) {
  auto* row = const_cast<uint8_t*>(weights.at(first_row + blockIdx.x, 0));
  for (int column = 4 * threadIdx.x; column < weights.columns(); column += 4 * kThreads) {
    store_as(row + column * sizeof(Bf16), pack_bf16(load_as<float4>(stored[blockIdx.x] + column)));
  }
}

}  // namespace

void convert_rows(const Gpu& gpu, WeightFormat stored_format, const std::byte* stored, int first_row,
                  int num_rows, const Weights& weights) {
  if (stored_format == WeightFormat::kF32) {
    return launch<narrow_kernel>(gpu, {.grid = dim3(num_rows), .threads = kThreads, .overlaps = false},
                                 Rows<const float>{reinterpret_cast<const float*>(stored), weights.columns()},
                                 first_row, weights);
  }
  const Rows<const uint8_t> rows{reinterpret_cast<const uint8_t*>(stored),
                                 static_cast<int>(stored_bytes(stored_format, weights.columns()))};
  const dim3 grid(ceil_div(num_rows, packed::kRows), weights.num_strips());
  launch<pack_kernel>(gpu, {.grid = grid, .threads = kThreads, .overlaps = false}, rows, first_row, num_rows,
                      weights);
}

}  // namespace qwick::cuda
