#include "backend/cuda/gpu.h"

#include "base/error.h"

namespace qwick::cuda {

void check(cudaError_t status, const char* doing) {
  if (status != cudaSuccess) throw Error("the GPU failed while {}: {}", doing, cudaGetErrorString(status));
}

Gpu open_gpu(int card) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver < CUDART_VERSION / 1000 * 1000) {
    throw Error("{}. Install NVIDIA's driver 580 or newer, or pass --device cpu",
                driver == 0 ? "no NVIDIA driver was found"
                            : fmt::format("the NVIDIA driver supports CUDA {}.{}, and qwick needs {}",
                                          driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000));
  }
  int num_cards = 0;
  if (cudaGetDeviceCount(&num_cards) == cudaSuccess && num_cards > 0) card %= num_cards;
  if (const cudaError_t status = cudaSetDevice(card); status != cudaSuccess) {
    throw Error(
        "the GPU cannot be used: {}. Check that nvidia-smi works (a driver update needs a reboot) and what "
        "CUDA_VISIBLE_DEVICES holds, or pass --device cpu",
        cudaGetErrorString(status));
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, card), "reading its properties");
  if (properties.major < 8) {
    throw Error("the {} has compute capability {}.{}, and qwick needs 8.0 or more. Pass --device cpu",
                properties.name, properties.major, properties.minor);
  }
  int kernel_version = 0;
  if (const cudaError_t status = find_kernel_version(kernel_version); status != cudaSuccess) {
    throw Error("this build's kernels do not load on the {}: {}. Build with -DQWICK_CUDA_ARCHITECTURES={}{}",
                properties.name, cudaGetErrorString(status), properties.major, properties.minor);
  }
  Gpu gpu{.name = properties.name,
          .id = {properties.uuid.bytes, sizeof(properties.uuid.bytes)},
          .num_cards = num_cards,
          .num_sms = properties.multiProcessorCount,
          .block_shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
          .sm_shared_bytes = static_cast<int>(properties.sharedMemPerMultiprocessor),
          .has_dependent_launch = kernel_version >= 90,
          .is_hopper = kernel_version == 90 && properties.major == 9};
  check(cudaStreamCreateWithFlags(&gpu.stream, cudaStreamNonBlocking), "making a stream");
  return gpu;
}

DeviceBytes allocate(size_t bytes) {
  void* memory = nullptr;
  if (cudaMalloc(&memory, bytes) != cudaSuccess) {
    const cudaError_t status = cudaGetLastError();
    throw Error("cannot take {} MiB of GPU memory: {}", bytes >> 20, cudaGetErrorString(status));
  }
  return DeviceBytes(static_cast<std::byte*>(memory));
}

PinnedBytes allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaMallocHost(&memory, bytes), "pinning host memory");
  return PinnedBytes(static_cast<std::byte*>(memory));
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "making an event");
  return Event(event);
}

}  // namespace qwick::cuda
