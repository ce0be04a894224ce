#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/rates.h"

namespace qwick::cuda {
namespace {

__global__ void read_kernel(const uint4* memory, size_t count, uint32_t* sink) {
  uint32_t sum = 0;
  const size_t stride = static_cast<size_t>(gridDim.x) * blockDim.x;
#pragma unroll 8
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) {
    const uint4 four = __ldcs(memory + i);
    sum += four.x ^ four.y ^ four.z ^ four.w;
  }
  if (sum == 1) *sink = sum;
}

constexpr int kProductThreads = 256;
constexpr int kRounds = 20000;

// Small finite values, whether they are read as BF16 or as FP8. Zeros would draw less power, and run faster.
__device__ uint32_t random_operands(int index) { return (random_bits(1, index) & 0x8f8f8f8fU) | 0x30303030U; }

// Each round is a 16 x 128 product over 32 bytes of depth for each warp.
template <WeightFormat kFormat>
__global__ void __launch_bounds__(kProductThreads) product_kernel(float* sink) {
  float sums[16][4] = {};
#ifdef QWICK_HOPPER
  __shared__ __align__(1024) uint32_t tile[128 * 32];
  for (int i = threadIdx.x; i < 128 * 32; i += kProductThreads) tile[i] = random_operands(i);
  fence_async_proxy();
  __syncthreads();
  pin(sums);
  begin_products();
  for (int round = 0; round < kRounds; round += 4) {
#pragma unroll
    for (int k = 0; k < 8; k += 2)
      warpgroup_mma<kFormat>(sums, describe_tile(tile) + k, describe_tile(tile) + k, true);
    commit_products();
    wait_for_products<1>();
  }
  wait_for_products<0>();
  pin(sums);
#else
  const int first = 4 * threadIdx.x;
  const uint4 values{random_operands(first), random_operands(first + 1), random_operands(first + 2),
                     random_operands(first + 3)};
  for (int i = 0; i < 16; ++i) sums[i][0] = i;
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int block = 0; block < 8; ++block) mma_block(sums, block, values, values);
  }
#endif
  float total = 0;
#pragma unroll
  for (const auto& four : sums) total += four[0] + four[1] + four[2] + four[3];
  if (total == 1) *sink = total;
}

template <typename Work>
double median_seconds(const Gpu& gpu, Work work) {
  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  float milliseconds[9];
  for (float& time : milliseconds) {
    check(cudaEventRecord(start.get(), gpu.stream), "measuring its rates");
    work();
    check(cudaEventRecord(stop.get(), gpu.stream), "measuring its rates");
    check(cudaEventSynchronize(stop.get()), "measuring its rates");
    check(cudaEventElapsedTime(&time, start.get(), stop.get()), "measuring its rates");
  }
  std::sort(std::begin(milliseconds), std::end(milliseconds));
  return milliseconds[std::size(milliseconds) / 2] / 1e3;
}

template <WeightFormat kFormat>
double operations_per_second(const Gpu& gpu, float* sink) {
  const Launch shape{.grid = dim3(2 * gpu.num_sms), .threads = kProductThreads, .overlaps = false};
  const double operations =
      2.0 * 16 * 128 * (32 / value_bytes(kFormat)) * kRounds * (kProductThreads / kWarpSize) * shape.grid.x;
  return operations / median_seconds(gpu, [&] { launch<product_kernel<kFormat>>(gpu, shape, sink); });
}

}  // namespace

DeviceRates measure_rates(const Gpu& gpu) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "measuring its rates");
  const size_t bytes = std::min(free_bytes / 2, size_t{4} << 30);
  const DeviceBytes memory = allocate(bytes);
  check(cudaMemsetAsync(memory.get(), 0x5a, bytes, gpu.stream), "measuring its rates");
  DeviceRates rates;
  rates.read_bytes_per_second =
      bytes / median_seconds(gpu, [&] {
        launch<read_kernel>(gpu, {.grid = dim3(4 * gpu.num_sms), .threads = 512, .overlaps = false},
                            reinterpret_cast<const uint4*>(memory.get()), bytes / sizeof(uint4),
                            reinterpret_cast<uint32_t*>(memory.get()));
      });
  auto* sink = reinterpret_cast<float*>(memory.get());
  rates.bf16_operations_per_second = operations_per_second<WeightFormat::kBf16>(gpu, sink);
  rates.fp8_operations_per_second = gpu.is_hopper ? operations_per_second<WeightFormat::kFp8Block>(gpu, sink)
                                                  : rates.bf16_operations_per_second;
  return rates;
}

}  // namespace qwick::cuda
