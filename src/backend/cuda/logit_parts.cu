#include "backend/cuda/kernel.cuh"
#include "backend/cuda/logit_parts.h"

namespace qwick::cuda {
namespace {

constexpr int kThreads = 256;

// Block (x, row, rank). Rows on both sides are padded to a multiple of four.
__global__ void join_kernel(Rows<float> parts, int vocab_size, Rows<float> logits) {
  release_successor();
  const Range own = Rank{static_cast<int>(blockIdx.z), static_cast<int>(gridDim.z)}.tokens(vocab_size);
  const int column = 4 * (blockIdx.x * kThreads + threadIdx.x);
  if (column >= own.count) return;
  store_as(logits[blockIdx.y] + own.first + column,
           load_as<float4>(parts[blockIdx.z * gridDim.y + blockIdx.y] + column));
}

}  // namespace

void join_logit_parts(const Gpu& gpu, Rows<float> parts, int num_ranks, int num_rows, int vocab_size,
                      Rows<float> logits) {
  const dim3 grid(ceil_div(parts.stride, 4 * kThreads), num_rows, num_ranks);
  launch<join_kernel>(gpu, {.grid = grid, .threads = kThreads, .overlaps = false}, parts, vocab_size, logits);
}

}  // namespace qwick::cuda
