#pragma once

// The kernel behind every few-row product.
//
// A block takes 16 weight rows (a tile) at a time, and deals the tile's strips out to its warps. Each warp
// keeps its next few strips on their way into shared memory, and asks for the first ones before it waits for
// its input, so that memory stays busy from one stage to the next. The weights are the tensor cores' 16-row
// operand and the step's rows their 8-column one.
//
// A Product says what the tiles are:
//   kRouting, input, num_tiles, num_tokens
//   int num_strips(tile)
//   Strip strip(tile, index, Context)
//   void finish(tile, token, row, float2 sums, Context), where `sums` are those of tile rows `row` and `row +
//   8`

#include <algorithm>

#include "backend/cuda/choose_experts.cuh"
#include "backend/cuda/few_rows.h"
#include "backend/cuda/mma.cuh"

namespace qwick::cuda::few_rows {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 16;
constexpr int kLeastDepth = 2;  // strips that a warp has on their way
constexpr int kMostDepth = 3;
constexpr int kRowPadding = 8;  // of a staged input row, against bank conflicts

enum class Routing {
  kNone,
  kAfterWait,   // the predecessor makes the scores
  kBeforeWait,  // the predecessor waited for them before it released this kernel
};

// kStripBytes of each row of a tile. The upper and the lower eight rows may be of different matrices.
struct Strip {
  const uint8_t* upper;
  const uint8_t* lower;
  const float* upper_scale;
  const float* lower_scale;
  WeightFormat format;
  int row_bytes;
  int num_rows;
  int input_offset;  // of the values that it meets
};

__device__ inline Strip make_strip(const Weights& upper, int upper_row, const Weights& lower, int lower_row,
                                   int index, int input_offset) {
  return {upper.at(upper_row, index),
          lower.at(lower_row, index),
          upper.scale_at(upper_row, index),
          lower.scale_at(lower_row, index),
          upper.format,
          upper.row_bytes,
          kTileRows,
          input_offset + index * upper.strip_columns()};
}

struct alignas(16) StripHeader {
  float upper_scale;
  float lower_scale;
  WeightFormat format;
  int input_offset;
};

struct StripBuffer {
  char bytes[kTileRows * kStripBytes];
};

// What a block knows of the step's rows.
struct Context {
  Choice choices[kFewRows][kMaxChosenExperts + 1];
  float square_sums[kFewRows][kWarps];
  StripHeader headers[kMostDepth][kWarps];
};

// Shared memory is the strip buffers, a Context, two sets of the warps' partial sums, and the staged input.
constexpr int kBuffersBytes = kWarps * sizeof(StripBuffer);
constexpr int partial_bytes(int num_tokens) { return 2 * kWarps * num_tokens * kTileRows * sizeof(float); }
constexpr int staged_bytes(int num_rows, int width) {
  return num_rows * (width + kRowPadding) * sizeof(Bf16);
}
constexpr int shared_bytes(int depth, int num_tokens, int input_bytes) {
  return depth * kBuffersBytes + sizeof(Context) + partial_bytes(num_tokens) + input_bytes;
}

// Residual rows times the norm's gain. The norm's divisor is applied to the product's result.
struct NormedInput {
  static constexpr int kMostPasses = 4;
  static constexpr int kMostWidth = kMostPasses * 4 * kThreads;
  struct Preloaded {
    float4 gains[kMostPasses];
  };

  NormedRows rows;

  constexpr int stride() const { return rows.width + kRowPadding; }
  constexpr int bytes() const { return staged_bytes(rows.num_rows, rows.width); }

  __device__ Preloaded preload() const {
    Preloaded preloaded;
#pragma unroll
    for (int pass = 0; pass < kMostPasses; ++pass) {
      const int column = 4 * (pass * kThreads + threadIdx.x);
      if (column < rows.width) preloaded.gains[pass] = load_as<float4>(rows.gain + column);
    }
    return preloaded;
  }

  __device__ const Bf16* stage(const Preloaded& preloaded, Bf16* staged, Context& context) const {
#pragma unroll 1
    for (int row = 0; row < rows.num_rows; ++row) {
      const float* source = rows.row(row);
      float4 values[kMostPasses];
#pragma unroll
      for (int pass = 0; pass < kMostPasses; ++pass) {
        const int column = 4 * (pass * kThreads + threadIdx.x);
        if (column < rows.width) values[pass] = __ldcg(reinterpret_cast<const float4*>(source + column));
      }
      float squares = 0;
#pragma unroll
      for (int pass = 0; pass < kMostPasses; ++pass) {
        const int column = 4 * (pass * kThreads + threadIdx.x);
        if (column >= rows.width) continue;
        squares += dot(values[pass], values[pass]);
        store_as(staged + row * stride() + column, pack_bf16(values[pass] * preloaded.gains[pass]));
      }
      squares = lane_sum(squares);
      if (lane_index() == 0) context.square_sums[row][threadIdx.x / kWarpSize] = squares;
    }
    return staged;
  }

  __device__ float factor(int row, const Context& context) const {
    float squares = 0;
#pragma unroll
    for (const float part : context.square_sums[row]) squares += part;
    return rsqrtf(__fdividef(squares, rows.width) + rows.epsilon);
  }
};

// BF16 rows. Small ones are staged, which costs one trip to L2 instead of one for each strip.
struct PlainInput {
  static constexpr int kMostStagedBytes = 20 << 10;
  struct Preloaded {};

  Rows<Bf16> rows;
  int num_rows;
  int width;

  constexpr bool is_staged() const { return staged_bytes(num_rows, width) <= kMostStagedBytes; }
  constexpr int stride() const { return is_staged() ? width + kRowPadding : rows.stride; }
  constexpr int bytes() const { return is_staged() ? staged_bytes(num_rows, width) : 0; }

  __device__ Preloaded preload() const { return {}; }

  __device__ const Bf16* stage(Preloaded, Bf16* staged, Context&) const {
    if (!is_staged()) return rows.values;
    for (int row = 0; row < num_rows; ++row) {
      copy_async(staged + row * stride(), rows[row], width * sizeof(Bf16), threadIdx.x, kThreads);
    }
    commit_copies();
    wait_for_copies<0>();
    return staged;
  }

  __device__ float factor(int, const Context&) const { return 1; }
};

// Odd rows swap their halves, so that the two rows that a quarter of a warp reads share no bank.
__device__ inline int piece_offset(int row, int piece) {
  return row * kStripBytes + (piece ^ (row % 2 * 4)) * 16;
}

__device__ inline void request(const Strip& strip, StripBuffer& buffer, StripHeader& header) {
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = 4 * i + lane / 8;
    const uint8_t* source = (i < 2 ? strip.upper : strip.lower) + (row % 8 * strip.row_bytes + lane % 8 * 16);
    if (row < strip.num_rows) copy_async_16(buffer.bytes + piece_offset(row, lane % 8), source);
  }
  if (lane == 0) {
    header.format = strip.format;
    header.input_offset = strip.input_offset;
    if (strip.format == WeightFormat::kFp8Block) {
      copy_async_4(&header.upper_scale, strip.upper_scale);
      copy_async_4(&header.lower_scale, strip.lower_scale);
    }
  }
}

__device__ inline uint32_t bf16_to_f16(uint32_t pair) {
  const float2 values = unpack_bf16(pair);
  return pack_f16(values.x, values.y);
}

// A lane holds bytes [16 t, 16 t + 16) of each half of its two rows. That is not the order in which the
// tensor cores number columns, but any order will do if the input is taken in the same one.
__device__ inline void multiply(const StripHeader& header, const uint4 (&upper)[2], const uint4 (&lower)[2],
                                const Bf16* input, float (&sums)[4]) {
  const int t = lane_index() % 4;
  input += header.input_offset;
  float halves[2][4] = {};
  if (header.format == WeightFormat::kFp8Block) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint4 first = load_as<uint4>(input + 64 * half + 16 * t);
      const uint4 second = load_as<uint4>(input + 64 * half + 16 * t + 8);
      const auto step = [&](uint32_t upper_four, uint32_t lower_four, uint32_t b0, uint32_t b1) {
        const uint2 a = widen_fp8(upper_four);
        const uint2 b = widen_fp8(lower_four);
        mma(halves[half], {a.x, b.x, a.y, b.y}, b0, b1);
      };
      step(upper[half].x, lower[half].x, first.x, first.y);
      step(upper[half].y, lower[half].y, first.z, first.w);
      step(upper[half].z, lower[half].z, second.x, second.y);
      step(upper[half].w, lower[half].w, second.z, second.w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sums[i] +=
          (halves[0][i] + halves[1][i]) * kFp8Rebias * (i < 2 ? header.upper_scale : header.lower_scale);
    }
    return;
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint4 x = load_as<uint4>(input + 32 * half + 8 * t);
    const uint4 first{upper[half].x, lower[half].x, upper[half].y, lower[half].y};
    const uint4 second{upper[half].z, lower[half].z, upper[half].w, lower[half].w};
    if (header.format == WeightFormat::kBf16) {
      mma(halves[half], first, x.x, x.y);
      mma(halves[half], second, x.z, x.w);
    } else {
      mma<WeightFormat::kF16>(halves[half], first, bf16_to_f16(x.x), bf16_to_f16(x.y));
      mma<WeightFormat::kF16>(halves[half], second, bf16_to_f16(x.z), bf16_to_f16(x.w));
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += halves[0][i] + halves[1][i];
}

// One warp's strips, in the order in which it will use them.
template <typename Product>
class StripQueue {
 public:
  __device__ StripQueue(const Product& product, Context& context, StripBuffer* buffers, int depth)
      : product_(product), context_(context), buffers_(buffers), depth_(depth), warp_(warp_index()) {}

  __device__ void fill() {
    index_ = warp_;
#pragma unroll 1
    for (int slot = 0; slot < depth_; ++slot) request_next(slot);
  }

  __device__ void multiply_next(const Bf16* input, float (&sums)[4]) {
    if (depth_ == kLeastDepth) {
      wait_for_copies<kLeastDepth - 1>();
    } else {
      wait_for_copies<kMostDepth - 1>();
    }
    __syncwarp();
    const int lane = lane_index();
    const StripHeader header = context_.headers[slot_][warp_];
    const char* bytes = buffers_[slot_ * kWarps + warp_].bytes;
    uint4 upper[2];
    uint4 lower[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      upper[half] = load_as<uint4>(bytes + piece_offset(lane / 4, 4 * half + lane % 4));
      lower[half] = load_as<uint4>(bytes + piece_offset(lane / 4 + 8, 4 * half + lane % 4));
    }
    __syncwarp();
    request_next(slot_);
    slot_ = slot_ + 1 == depth_ ? 0 : slot_ + 1;
    multiply(header, upper, lower, input, sums);
  }

 private:
  __device__ void request_next(int slot) {
    while (tile_ < product_.num_tiles && index_ >= product_.num_strips(tile_)) {
      tile_ += gridDim.x;
      index_ = warp_;
    }
    if (tile_ < product_.num_tiles) {
      request(product_.strip(tile_, index_, context_), buffers_[slot * kWarps + warp_],
              context_.headers[slot][warp_]);
      index_ += kWarps;
    }
    commit_copies();
  }

  const Product& product_;
  Context& context_;
  StripBuffer* buffers_;
  int depth_;
  int warp_;
  int slot_ = 0;
  int tile_ = blockIdx.x;
  int index_ = 0;
};

template <typename Product>
__global__ void __launch_bounds__(kThreads, 2) kernel(const __grid_constant__ Product product, int depth) {
  extern __shared__ __align__(128) char shared[];
  auto& context = *reinterpret_cast<Context*>(shared + depth * kBuffersBytes);
  auto* partials = reinterpret_cast<float2*>(&context + 1);  // [set, warp, token, row]
  auto* staged =
      reinterpret_cast<Bf16*>(reinterpret_cast<char*>(partials) + partial_bytes(product.num_tokens));
  const int warp = warp_index();
  const int lane = lane_index();
  const int num_tokens = product.num_tokens;
  StripQueue queue(product, context, reinterpret_cast<StripBuffer*>(shared), depth);

  // Every block repeats the choice of experts, which is quicker than a stage of its own.
  const auto choose_experts = [&](const auto& routed, auto meanwhile) {
    RouterScores scores;
    if (warp < routed.num_rows) scores.load(routed.scores[warp], routed.shape.num_experts);
    meanwhile();
    if (warp < routed.num_rows) {
      const Choice choice = scores.choose(routed.shape);
      if (lane <= routed.shape.num_chosen) context.choices[warp][lane] = choice;
    }
    __syncthreads();
  };
  const Bf16* input = nullptr;
  if constexpr (Product::kRouting == Routing::kAfterWait) {
    const auto preloaded = product.input.preload();
    wait_for_predecessor();
    release_successor();
    choose_experts(product, [&] { input = product.input.stage(preloaded, staged, context); });
    queue.fill();
  } else {
    release_successor();
    const auto preloaded = product.input.preload();
    if constexpr (Product::kRouting == Routing::kBeforeWait) choose_experts(product, [] {});
    queue.fill();
    wait_for_predecessor();
    input = product.input.stage(preloaded, staged, context);
    __syncthreads();
  }
  input += min(lane / 4, num_tokens - 1) * product.input.stride();

  int set = 0;
  for (int tile = blockIdx.x; tile < product.num_tiles; tile += gridDim.x, set ^= 1) {
    float sums[4] = {};
    const int num_strips = product.num_strips(tile);
#pragma unroll 1
    for (int index = warp; index < num_strips; index += kWarps) queue.multiply_next(input, sums);

    float2* tile_partials = partials + set * kWarps * num_tokens * 8;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * (lane % 4) + i;
      if (token < num_tokens)
        tile_partials[(warp * num_tokens + token) * 8 + lane / 4] = {sums[i], sums[i + 2]};
    }
    __syncthreads();
    // The last warps finish the tile, since they have the fewest strips.
    if (const int thread = kThreads - 1 - threadIdx.x; thread < num_tokens * 8) {
      float2 total{};
#pragma unroll
      for (int from = 0; from < kWarps; ++from) {
        const float2 part = tile_partials[from * num_tokens * 8 + thread];
        total = {total.x + part.x, total.y + part.y};
      }
      product.finish(tile, thread / 8, thread % 8, total, context);
    }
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
