#pragma once

// Hands buffers in shared memory from some warps of a block to others.

#include "backend/cuda/mma.cuh"

#if __CUDA_ARCH__ >= 900
#define QWICK_BARRIER_TEST "try_wait"
#else
#define QWICK_BARRIER_TEST "test_wait"
#endif

namespace qwick::cuda {

// Its phase flips once `count` threads have arrived and all expected bytes are in.
class Barrier {
 public:
  __device__ void init(int count) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  __device__ void arrive() {
    asm volatile("{\n.reg .b64 state;\nmbarrier.arrive.shared.b64 state, [%0];\n}" ::"r"(address())
                 : "memory");
  }

  // Once for the warp, when all of its lanes are here.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // Arrives when this thread's cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Hopper only.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Waits for the phase of this parity to end. On a new barrier, parity 1 has.
  __device__ void wait(int parity) {
    asm volatile("{\n.reg .pred done;\nagain:\nmbarrier." QWICK_BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1;\n@!done bra again;\n}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
  }

  // For lanes that each have their own barrier. The warp stays together.
  __device__ void wait_for_all_lanes(int parity) {
    asm volatile("{\n.reg .pred done;\nagain:\nmbarrier." QWICK_BARRIER_TEST
                 ".parity.shared.b64 done, [%0], %1;\nvote.sync.all.pred done, done, 0xffffffff;\n@!done "
                 "bra.uni again;\n}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
    __syncwarp();
  }

  __device__ bool is_done(int parity) {
    int done;
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.test_wait.parity.shared.b64 p, [%1], %2;\nselp.b32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done != 0;
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A place in a ring of buffers.
struct StageCursor {
  int num_stages = 0;
  int index = 0;
  int parity = 0;

  __device__ void advance() {
    if (++index == num_stages) {
      index = 0;
      parity ^= 1;
    }
  }
};

// __syncthreads for kThreads of a block's threads. Each such group needs a number of its own, from 1 on.
template <int kNumber, int kThreads>
__device__ void sync_some() {
  asm volatile("bar.sync %0, %1;" ::"n"(kNumber), "n"(kThreads) : "memory");
}

}  // namespace qwick::cuda
