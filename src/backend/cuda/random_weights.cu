#include "backend/cuda/kernel.cuh"
#include "backend/cuda/matrix.h"

namespace qwick::cuda {
namespace {

__global__ void fill_kernel(RandomWeights random, WeightFormat format, size_t num_words, uint32_t* words) {
  const size_t stride = static_cast<size_t>(gridDim.x) * blockDim.x;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < num_words; i += stride) {
    uint32_t word = 0;
    if (format == WeightFormat::kFp8Block) {
      for (int j = 0; j < 4; ++j) word |= random.bits(format, 4 * i + j) << (8 * j);
    } else {
      for (int j = 0; j < 2; ++j) word |= random.bits(format, 2 * i + j) << (16 * j);
    }
    words[i] = word;
  }
}

}  // namespace

void fill_random(const Gpu& gpu, const StoredRows& rows, std::byte* values) {
  launch<fill_kernel>(gpu, {.grid = dim3(8 * gpu.num_sms), .threads = 256, .overlaps = false}, *rows.random,
                      rows.format, rows.rows * rows.row_bytes() / 4, reinterpret_cast<uint32_t*>(values));
}

cudaError_t find_kernel_version(int& version) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, fill_kernel);
  version = attributes.ptxVersion;
  return status;
}

}  // namespace qwick::cuda
