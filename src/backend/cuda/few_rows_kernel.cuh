#pragma once

// The kernel behind every few-row product. A block takes 16 weight rows (a tile) at a time, and its warps
// form a pipeline in which none waits for another's latency:
//   - fetchers keep a ring of strips full. They start before the input exists, so memory stays busy between
//   stages;
//   - multipliers stage the input, then share out each tile's strips;
//   - finishers add up the multipliers' parts, and write the result.
//
// A Product says what the tiles are:
//   kRouting, input, num_tiles, num_tokens
//   int num_strips(tile)
//   Strip strip(tile, index, Context)
//   void finish(tile, token, row, float2 sums, Context), where `sums` are those of tile rows `row` and `row +
//   8`

#include <algorithm>
#include <bit>

#include "backend/cuda/barrier.cuh"
#include "backend/cuda/choose_experts.cuh"
#include "backend/cuda/few_rows.h"
#include "backend/cuda/few_rows_strip.cuh"

namespace qwick::cuda::few_rows {

constexpr int kMultipliers = 8;  // warps
constexpr int kFetchers = 4;
constexpr int kFinishers = 2;
constexpr int kMultiplierThreads = kMultipliers * kWarpSize;
constexpr int kFetcherThreads = kFetchers * kWarpSize;
constexpr int kThreads = (kMultipliers + kFetchers + kFinishers) * kWarpSize;
constexpr int kStageStrips = kFetcherThreads / 8;
constexpr int kLeastDepth = 2;  // stages in the ring
constexpr int kMostDepth = 3;
constexpr int kRowPadding = 8;  // of a staged input row, against bank conflicts
static_assert(kMultipliers == kFewRows && kStageStrips == 2 * kMultipliers &&
              kFinishers * kWarpSize == 8 * kFewRows);

enum class Routing {
  kNone,
  kAfterWait,   // the predecessor makes the scores
  kBeforeWait,  // the predecessor waited for them before it released this kernel
};

struct alignas(16) Context {
  StripHeader headers[kMostDepth][kStageStrips];
  Choice choices[kFewRows][kMaxChosenExperts + 1];
  float square_sums[kMultipliers];
  Barrier filled[kMostDepth];
  Barrier emptied[kMostDepth];
  Barrier parts_written[2];
  Barrier parts_read[2];
};

// Shared memory is the ring, a Context, two sets of the multipliers' parts, and the staged input.
using Stage = StripBytes[kStageStrips];
constexpr int parts_bytes(int num_tokens) {
  return 2 * kMultipliers * num_tokens * kTileRows * sizeof(float);
}
constexpr int staged_bytes(int num_rows, int width) {
  return num_rows * (width + kRowPadding) * sizeof(Bf16);
}
constexpr int shared_bytes(int depth, int num_tokens, int input_bytes) {
  return depth * sizeof(Stage) + sizeof(Context) + parts_bytes(num_tokens) + input_bytes;
}

// Residual rows times the norm's gain. The norm's divisor is applied to the product's result.
struct NormedInput {
  NormedRows rows;
  int warps_shift = std::countr_zero(kMultipliers / std::bit_ceil<unsigned>(rows.num_rows));  // of each row

  constexpr int stride() const { return rows.width + kRowPadding; }
  constexpr int bytes() const { return staged_bytes(rows.num_rows, rows.width); }

  __device__ void prefetch() const {
    for (int column = 8 * threadIdx.x; column < rows.width; column += 8 * kMultiplierThreads) {
      prefetch_to_l2(rows.gain + column);
    }
  }

  __device__ const Bf16* wait_and_stage(Bf16* staged, Context& context) const {
    constexpr int kBatch = 5;
    const int row = threadIdx.x / kWarpSize >> warps_shift;
    const int step = 4 * kWarpSize << warps_shift;
    const int own_column = 4 * threadIdx.x & (step - 1);
    const int width = row < rows.num_rows ? rows.width : 0;
    const float* source = rows.row(min(row, rows.num_rows - 1));
    prefetch();
    wait_for_predecessor();
    float squares = 0;
    for (int first = own_column; first < width; first += kBatch * step) {
      float4 values[kBatch];
      float4 gains[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step >= width) break;
        values[i] = __ldcg(reinterpret_cast<const float4*>(source + first + i * step));
        gains[i] = load_as<float4>(rows.gain + first + i * step);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step >= width) break;
        squares += dot(values[i], values[i]);
        store_as(staged + row * stride() + first + i * step, pack_bf16(values[i] * gains[i]));
      }
    }
    squares = lane_sum(squares);
    if (lane_index() == 0) context.square_sums[threadIdx.x / kWarpSize] = squares;
    return staged;
  }

  __device__ float factor(int row, const Context& context) const {
    float squares = 0;
#pragma unroll
    for (int warp = 0; warp < kMultipliers; ++warp)
      squares += warp >> warps_shift == row ? context.square_sums[warp] : 0;
    return rsqrtf(__fdividef(squares, rows.width) + rows.epsilon);
  }
};

// BF16 rows. Small ones are staged, which costs one trip to L2 instead of one for each strip.
struct PlainInput {
  static constexpr int kMostStagedBytes = 28 << 10;

  Rows<Bf16> rows;
  int num_rows;
  int width;

  constexpr bool is_staged() const { return staged_bytes(num_rows, width) <= kMostStagedBytes; }
  constexpr int stride() const { return is_staged() ? width + kRowPadding : rows.stride; }
  constexpr int bytes() const { return is_staged() ? staged_bytes(num_rows, width) : 0; }

  __device__ const Bf16* wait_and_stage(Bf16* staged, Context&) const {
    wait_for_predecessor();
    if (!is_staged()) return rows.values;
    for (int row = 0; row < num_rows; ++row) {
      copy_async(staged + row * stride(), rows[row], width * sizeof(Bf16), threadIdx.x, kMultiplierThreads);
    }
    commit_copies();
    wait_for_copies<0>();
    return staged;
  }

  __device__ float factor(int, const Context&) const { return 1; }
};

template <typename Product>
__device__ void fetch(const Product& product, Stage* ring, int depth, Context& context) {
  const int thread = threadIdx.x - kMultiplierThreads;
  if constexpr (Product::kRouting != Routing::kNone) {
    // Every block repeats the choice of experts, which is quicker than a stage of its own.
    for (int row = thread / kWarpSize; row < product.num_rows; row += kFetchers) {
      const Choice choice = choose_experts(product.scores[row], product.shape);
      if (lane_index() <= product.shape.num_chosen) context.choices[row][lane_index()] = choice;
    }
    sync_some<1, kFetcherThreads>();
  }
  StageCursor stage{depth};
  for (int tile = blockIdx.x; tile < product.num_tiles; tile += gridDim.x) {
    const int num_strips = product.num_strips(tile);
    for (int first = 0; first < num_strips; first += kStageStrips, stage.advance()) {
      const int own = thread / 8;
      const Strip strip = product.strip(tile, min(first + own, num_strips - 1), context);
      if (stage.parity == 1) wait_for_predecessor();  // to sleep rather than spin
      context.emptied[stage.index].wait(stage.parity ^ 1);
      if (first + own < num_strips)
        request(strip, thread % 8, ring[stage.index][own], context.headers[stage.index][own]);
      context.filled[stage.index].arrive_after_copies();
      context.filled[stage.index].arrive_as_warp();
    }
  }
  commit_copies();
  wait_for_copies<0>();
}

template <typename Product>
__device__ void multiply(const Product& product, const Stage* ring, int depth, Bf16* staged, float2* parts,
                         Context& context) {
  const int warp = warp_index();
  const int lane = lane_index();
  const int num_tokens = product.num_tokens;
  const Bf16* input = product.input.wait_and_stage(staged, context);
  input += min(lane / 4, num_tokens - 1) * product.input.stride();
  sync_some<2, kMultiplierThreads>();

  StageCursor stage{depth};
  StageCursor set{2};
  for (int tile = blockIdx.x; tile < product.num_tiles; tile += gridDim.x, set.advance()) {
    float sums[4] = {};
    for (int left = product.num_strips(tile); left > 0; left -= kStageStrips, stage.advance()) {
      const StripBytes* strips = ring[stage.index] + 2 * warp;
      const StripHeader* headers = context.headers[stage.index] + 2 * warp;
      context.filled[stage.index].wait(stage.parity);
      if (2 * warp + 1 < left && headers[0].format == headers[1].format) {
        multiply_strips<2>(strips, headers, input, sums);
      } else {
#pragma unroll 1
        for (int i = 0; i < 2 && 2 * warp + i < left; ++i)
          multiply_strips<1>(strips + i, headers + i, input, sums);
      }
      context.emptied[stage.index].arrive_as_warp();
    }
    context.parts_read[set.index].wait(set.parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * (lane % 4) + i;
      const int at = ((set.index * kMultipliers + warp) * num_tokens + token) * 8 + lane / 4;
      if (token < num_tokens) parts[at] = {sums[i], sums[i + 2]};
    }
    context.parts_written[set.index].arrive_as_warp();
  }
}

template <typename Product>
__device__ void finish(const Product& product, const float2* parts, Context& context) {
  const int thread = threadIdx.x - kMultiplierThreads - kFetcherThreads;
  const int num_sums = 8 * product.num_tokens;
  wait_for_predecessor();
  StageCursor set{2};
  for (int tile = blockIdx.x; tile < product.num_tiles; tile += gridDim.x, set.advance()) {
    context.parts_written[set.index].wait(set.parity);
    float2 total{};
#pragma unroll
    for (int from = 0; from < kMultipliers; ++from) {
      const float2 part = parts[(set.index * kMultipliers + from) * num_sums + min(thread, num_sums - 1)];
      total = {total.x + part.x, total.y + part.y};
    }
    context.parts_read[set.index].arrive_as_warp();
    if (thread < num_sums) product.finish(tile, thread / 8, thread % 8, total, context);
  }
}

template <typename Product>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Product product, int depth) {
  extern __shared__ __align__(128) char shared[];
  auto* ring = reinterpret_cast<Stage*>(shared);
  auto& context = *reinterpret_cast<Context*>(ring + depth);
  auto* parts = reinterpret_cast<float2*>(&context + 1);  // [set, multiplier, token, row]
  auto* staged = reinterpret_cast<Bf16*>(reinterpret_cast<char*>(parts) + parts_bytes(product.num_tokens));
  if constexpr (Product::kRouting != Routing::kAfterWait) release_successor();
  if (threadIdx.x < kMostDepth) {
    context.filled[threadIdx.x].init(kFetcherThreads + kFetchers);
    context.emptied[threadIdx.x].init(kMultipliers);
  }
  if (threadIdx.x < 2) {
    context.parts_written[threadIdx.x].init(kMultipliers);
    context.parts_read[threadIdx.x].init(kFinishers);
  }
  __syncthreads();
  if constexpr (Product::kRouting == Routing::kAfterWait) {
    product.input.prefetch();
    wait_for_predecessor();
    release_successor();
  }
  const int warp = warp_index();
  if (warp < kMultipliers) {
    multiply(product, ring, depth, staged, parts, context);
  } else if (warp < kMultipliers + kFetchers) {
    fetch(product, ring, depth, context);
  } else {
    finish(product, parts, context);
  }
}

template <typename Product>
void run(const Gpu& gpu, const Product& product) {
  // Two blocks must fit on an SM for one stage to fetch its weights during the stage before.
  const int half_an_sm = gpu.sm_shared_bytes / 2 - 1024;
  const auto bytes = [&](int depth) {
    return shared_bytes(depth, product.num_tokens, product.input.bytes());
  };
  const int depth = bytes(kMostDepth) <= half_an_sm ? kMostDepth : kLeastDepth;
  launch<kernel<Product>>(gpu, {dim3(std::min(product.num_tiles, gpu.num_sms)), kThreads, bytes(depth)},
                          product, depth);
}

}  // namespace qwick::cuda::few_rows
