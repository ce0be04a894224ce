#pragma once

// What a few-row block does between the end of the kernel before it and its first product: it stages the
// input, and finds the routes.

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/choose_experts.cuh"
#include "backend/cuda/few_rows_product.h"

namespace qwick::cuda::few_rows {

constexpr int kMultipliers = 16;  // warps
constexpr int kMultiplierThreads = kMultipliers * kWarpSize;
static_assert(sizeof(KeptInput) == kMultipliers * sizeof(float));

// The staged rows follow it in shared memory.
struct alignas(16) Context {
  Routes routes;
  KeptInput sums;
  Barrier routed;
  int num_strips;  // of the block
};

template <bool kIsLoneRow>
class InputStage {
 public:
  // The block must synchronise before it goes on.
  __device__ InputStage(const Product& product, Context& context)
      : product_(product), context_(context), routes_(context.routes) {
    const int thread = threadIdx.x;
    if (thread < packed::kColumns) routes_.zeros[thread] = 0;
    if (!product.is_routed()) return;
    if (thread == 0) context_.routed.init(num_tokens());
    if (thread < kMaxExperts / 32) routes_.is_used[thread] = 0;
    if (thread < Routes::kMostUsed) store_as(routes_.choice_of[thread], ~uint64_t{0});
  }

  __device__ int num_tokens() const { return kIsLoneRow ? 1 : product_.num_tokens(); }
  __device__ bool is_staged() const { return kIsLoneRow || product_.input.is_staged; }

  // For multipliers, which must then synchronise.
  __device__ void wait_and_stage() {
    const Input& input = product_.input;
    const int warp = warp_index();
    if (input.ready.values == nullptr) stage_normed(warp);
    if (product_.routes_after_wait()) touch_upcoming(warp);
    if (product_.is_routed() && warp < num_tokens()) route(warp);
    wait_for_predecessor();
    if (input.ready.values != nullptr && is_staged() && warp >= kMultipliers - kFewRows) stage_ready();
  }

  __device__ Bf16* staged() const { return reinterpret_cast<Bf16*>(&context_ + 1); }

  __device__ int wait_for_tiles() const {
    if (product_.is_routed()) context_.routed.wait(0);
    return product_.num_tiles(routes_);
  }

  // One over the norms of a token and the next. The eight lanes that share them each take a `part` of the
  // sums.
  __device__ float2 factors(int token, int part) const {
    const Input& input = product_.input;
    if (!input.is_normed()) return {1, 1};
    const int bits = row_warp_bits();
    const auto factor = [&](int row) {
      const float* sums = context_.sums.square_sums + (min(row, num_tokens() - 1) << bits);
      float squares = (part >> bits == 0 ? sums[part] : 0) + ((part + 8) >> bits == 0 ? sums[part + 8] : 0);
#pragma unroll
      for (int step = 4; step < kWarpSize; step *= 2) squares += __shfl_xor_sync(kAllLanes, squares, step);
      return rsqrtf(__fdividef(squares, input.width()) + input.normed.epsilon);
    };
    return {factor(token), kIsLoneRow ? 0 : factor(token + 1)};
  }

  // For multipliers, once they are done. The blocks share out the work.
  __device__ void keep_staged() {
    const Input& input = product_.input;
    if (input.keep == nullptr) return;
#pragma unroll 1
    for (int at = 8 * (blockIdx.x * kMultiplierThreads + threadIdx.x); 2 * at < input.bytes();
         at += 8 * kMultiplierThreads * gridDim.x)
      store_as(input.keep->rows() + at, load_as<uint4>(staged() + at));
    if (blockIdx.x == gridDim.x - 1 && threadIdx.x < kMultipliers)
      input.keep->square_sums[threadIdx.x] = context_.sums.square_sums[threadIdx.x];
  }

 private:
  // The multipliers that stage each normed row, as a power of two.
  __device__ int row_warp_bits() const { return __clz(num_tokens() - 1) - __clz(kMultipliers - 1); }

  __device__ void stage_normed(int warp) {
    constexpr int kPasses = 4;  // loads that a thread has in flight
    const NormedRows& rows = product_.input.normed;
    const int row = warp >> row_warp_bits();
    if (row >= num_tokens()) return;
    const int step = 4 * kWarpSize << row_warp_bits();
    const float* source = rows.row(row);
    Bf16* target = staged() + row * staged_stride(rows.width);
    float squares = 0;
#pragma unroll 1
    for (int first = 4 * threadIdx.x & (step - 1); first < rows.width; first += kPasses * step) {
      float4 gains[kPasses];
      float4 values[kPasses];
      const auto for_each_pass = [&](auto visit) {
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (first + pass * step >= rows.width) break;
          visit(pass, first + pass * step);
        }
      };
      for_each_pass([&](int pass, int column) { gains[pass] = load_as<float4>(rows.gain + column); });
      wait_for_predecessor();
      for_each_pass([&](int pass, int column) {
        values[pass] = __ldcg(reinterpret_cast<const float4*>(source + column));
      });
      for_each_pass([&](int pass, int column) {
        squares += dot(values[pass], values[pass]);
        store_as(target + column, pack_bf16(values[pass] * gains[pass]));
      });
    }
    context_.sums.square_sums[warp] = lane_sum(squares);
  }

  // Memory would idle until the routes are known. A few warps keep it at work, with so little in
  // flight that the kernels before this one are not held up.
  __device__ void touch_upcoming(int warp) const {
    constexpr int kWarps = 4;
    constexpr int kBlockBytes = kWarps * kWarpSize * kLineBytes;
    if (warp < kMultipliers - kWarps) return;
#pragma unroll 1
    for (const Upcoming& weights : product_.upcoming) {
#pragma unroll 1
      for (int at = weights.bytes - (blockIdx.x + 1) * kBlockBytes; at >= 0; at -= gridDim.x * kBlockBytes) {
        if (context_.routed.is_done(0)) return;
        wait_for_touches(touch_line(weights.first + at + threadIdx.x * kLineBytes % kBlockBytes));
      }
    }
  }

  // For the multipliers that never route.
  __device__ void stage_ready() {
    const Input& input = product_.input;
    constexpr int kCopiers = kFewRows * kWarpSize;
    const int thread = threadIdx.x % kCopiers;
#pragma unroll 1
    for (int row = 0; row < num_tokens(); ++row) {
      copy_async(staged() + row * staged_stride(input.width()), input.ready[row],
                 input.width() * sizeof(Bf16), thread, kCopiers);
    }
    if (input.kept != nullptr && thread < kMultipliers)
      copy_async_4(context_.sums.square_sums + thread, input.kept->square_sums + thread);
    commit_copies();
    wait_for_copies<0>();
  }

  // Every block repeats this, which is quicker than a stage of its own. A warp takes a row.
  __device__ void route(int row) {
    const HeldExperts& shape = product_.shape;
    const int lane = lane_index();
    if (product_.is_gated()) wait_for_predecessor();
    const int chosen = choose_experts(product_.scores[row], shape.num_experts, shape.num_chosen);
    const int held = as_held(chosen, shape);
    const bool is_routed = held != kNotHeld;
    const int expert = max(held, 0);
    const unsigned routed_lanes = __ballot_sync(kAllLanes, is_routed);
    int used = 1 + __popc(routed_lanes & ((1U << lane) - 1));
    int num_used = 1 + __popc(routed_lanes);
    if (num_tokens() > 1) {
      if (is_routed) atomicOr(routes_.is_used + expert / 32, 1U << expert % 32);
      asm volatile("bar.sync 1, %0;" ::"r"(num_tokens() * kWarpSize) : "memory");
      const uint32_t word = routes_.is_used[lane % (kMaxExperts / 32)];
      int through = lane < kMaxExperts / 32 ? __popc(word) : 0;
#pragma unroll
      for (int step = 1; step < kMaxExperts / 32; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += earlier;
      }
      num_used = 1 + __shfl_sync(kAllLanes, through, kMaxExperts / 32 - 1);
      used = 1 + __shfl_sync(kAllLanes, through, expert / 32) -
             __popc(__shfl_sync(kAllLanes, word, expert / 32) >> expert % 32);
    }
    if (is_routed || lane == shape.num_chosen) {
      routes_.experts[is_routed ? used : 0] = expert;
      routes_.choice_of[is_routed ? used : 0][row] = lane;
      routes_.num_used = num_used;
    }
    context_.routed.arrive_as_warp();
    if (!product_.is_gated()) return;
    const float weight = weigh_held_experts(product_.scores[row], chosen, held, shape);
    if (lane <= shape.num_chosen) routes_.weights[row][lane] = weight;
  }

  const Product& product_;
  Context& context_;
  Routes& routes_;
};

}  // namespace qwick::cuda::few_rows
