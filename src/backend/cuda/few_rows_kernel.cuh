#pragma once

// The kernel behind every few-row product. A block takes 16 weight rows (a tile) at a time, and its warps
// form a pipeline in which none waits for another's latency:
//   - fetchers keep a ring of strips full, from before the input exists, so memory stays busy between stages;
//   - multipliers stage the input, then share out each tile's strips;
//   - finishers add up the multipliers' parts, and write the result.
//
// A Product says what the tiles are. Beside `input` and the members of Unrouted, it has:
//   - clear(Routes&) and route(Routes&), if routed: the multipliers work out what the tiles depend on;
//   - prefetch_while_routing(finisher warp), if it routes after the wait;
//   - kIsGated: whether a tile is eight rows of a gate (side 0) and the same of an up projection (side 1);
//   - num_strips(tile, side, Routes) and place(tile, side, index, Routes);
//   - finisher(tile, token, row, Routes): what to call with the sums of tile rows `row` and `row + 8`.
//
// few_rows_packed.cuh has the fetchers and multipliers for packed weights.
//
// A layer's kernels outgrow the instruction caches, so each launch fetches its code from L2 again, behind the
// weights. What runs after the wait must be short: unrolling it has always cost more than it gained.

#include <algorithm>
#include <bit>

#include "backend/cuda/barrier.cuh"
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
static_assert(kMultipliers == kFewRows && kFinishers * kWarpSize == 8 * kFewRows);

enum class Routing {
  kNone,
  kAfterWait,   // the predecessor makes the scores
  kBeforeWait,  // the predecessor waited for them before it released this kernel
};

struct alignas(16) Context {
  StripHeader headers[kMostDepth][kStageStrips];

  float square_sums[kFewRows][kMultipliers];
  Barrier filled[kMostDepth];
  Barrier emptied[kMostDepth];
  Barrier parts_written[2];
  Barrier parts_read[2];
  Barrier routed;
};

// A product whose tiles are known at launch.
struct Unrouted {
  static constexpr Routing kRouting = Routing::kNone;
  struct Routes {};

  int num_tokens;
  int most_tiles;

  __device__ int num_tiles(const Routes&) const { return most_tiles; }
  __device__ const Bf16* find_input(const Bf16* row, int, int offset, const Routes&) const {
    return row + offset;
  }
};

// Shared memory is the ring, a Context, the Routes, two sets of the multipliers' parts, and the staged input.
constexpr int kRoutesBytes = 3072;
using Stage = StripBytes[kStageStrips];
constexpr int parts_bytes(int num_tokens) {
  return 2 * kMultipliers * num_tokens * kTileRows * sizeof(float);
}
constexpr int staged_bytes(int num_rows, int width) {
  return num_rows * (width + kRowPadding) * sizeof(Bf16);
}
constexpr int shared_bytes(int depth, int num_tokens, int input_bytes) {
  return depth * sizeof(Stage) + sizeof(Context) + kRoutesBytes + parts_bytes(num_tokens) + input_bytes;
}

// Residual rows times the norm's gain. The norm's divisor is applied to the product's result.
struct NormedInput {
  static constexpr bool is_exclusive() { return true; }

  NormedRows rows;
  // The router leaves what it staged here, and the experts copy that while they find their routes.
  KeptInput* keep = nullptr;
  const KeptInput* kept = nullptr;

  constexpr int stride() const { return rows.width + kRowPadding; }
  constexpr int bytes() const { return staged_bytes(rows.num_rows, rows.width); }

  __device__ void prefetch() const {
#pragma unroll 1
    for (int column = 8 * threadIdx.x; column < rows.width; column += 8 * kMultiplierThreads) {
      prefetch_to_l2(rows.gain + column);
    }
  }

  __device__ void request_kept(Bf16* staged, Context& context) const {
    if (kept == nullptr) return;
    copy_async(staged, kept + 1, bytes(), threadIdx.x, kMultiplierThreads);
    copy_async(context.square_sums, kept->square_sums, sizeof(KeptInput), threadIdx.x, kMultiplierThreads);
    commit_copies();
  }

  // For finishers. The blocks share out the work.
  __device__ void keep_staged(const Bf16* staged, const Context& context, int thread) const {
    if (keep == nullptr) return;
#pragma unroll 1
    for (int at = 8 * (thread * gridDim.x + blockIdx.x); 2 * at < bytes();
         at += 8 * kFinishers * kWarpSize * gridDim.x)
      store_as(reinterpret_cast<Bf16*>(keep + 1) + at, load_as<uint4>(staged + at));
    if (blockIdx.x == 0)
      keep->square_sums[thread / kMultipliers][thread % kMultipliers] =
          context.square_sums[thread / kMultipliers][thread % kMultipliers];
  }

  __device__ const Bf16* wait_and_stage(Bf16* staged, Context& context) const {
    if (kept != nullptr) {
      wait_for_copies<0>();
      return staged;
    }
    prefetch();
    if (rows.num_rows == 1) {
      wait_and_stage<1, 5>(staged, context);
    } else {
      rows.num_rows <= 4 ? wait_and_stage<4, 2>(staged, context)
                         : wait_and_stage<kFewRows, 1>(staged, context);
    }
    return staged;
  }

  // A thread has four columns of every row, and loads kPasses of those at once. Spare rows repeat the last.
  template <int kRows, int kPasses>
  __device__ void wait_and_stage(Bf16* staged, Context& context) const {
    constexpr int kStep = 4 * kMultiplierThreads;
    int offsets[kRows];
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      offsets[row] = rows.row(min(row, rows.num_rows - 1)) - rows.residual.values;
    wait_for_predecessor();
    float squares[kRows] = {};
#pragma unroll 1
    for (int first = 4 * threadIdx.x; first < rows.width; first += kPasses * kStep) {
      float4 values[kPasses][kRows];
      float4 gains[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = first + pass * kStep;
        if (column >= rows.width) break;
        gains[pass] = load_as<float4>(rows.gain + column);
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          values[pass][row] =
              __ldcg(reinterpret_cast<const float4*>(rows.residual.values + offsets[row] + column));
        }
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int column = first + pass * kStep;
        if (column >= rows.width) break;
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          squares[row] += dot(values[pass][row], values[pass][row]);
          store_as(staged + min(row, rows.num_rows - 1) * stride() + column,
                   pack_bf16(values[pass][row] * gains[pass]));
        }
      }
    }
#pragma unroll
    for (float& sum : squares) sum = lane_sum(sum);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (lane_index() == 0) context.square_sums[row][threadIdx.x / kWarpSize] = squares[row];
    }
  }

  __device__ float factor(int row, const Context& context) const {
    float squares = 0;
#pragma unroll
    for (const float sum : context.square_sums[row]) squares += sum;
    return rsqrtf(__fdividef(squares, rows.width) + rows.epsilon);
  }
};

// BF16 rows. Small ones are staged, which costs one trip to L2 instead of one for each strip.
struct PlainInput {
  static constexpr bool is_exclusive() { return false; }
  static constexpr int kMostStagedBytes = 20 << 10;

  Rows<Bf16> rows;
  int num_rows;
  int width;
  bool is_staged = staged_bytes(num_rows, width) <= kMostStagedBytes;

  constexpr int stride() const { return is_staged ? width + kRowPadding : rows.stride; }
  constexpr int bytes() const { return is_staged ? staged_bytes(num_rows, width) : 0; }

  __device__ const Bf16* wait_and_stage(Bf16* staged, Context&) const {
    wait_for_predecessor();
    if (!is_staged) return rows.values;
#pragma unroll 1
    for (int row = 0; row < num_rows; ++row) {
      copy_async(staged + row * stride(), rows[row], width * sizeof(Bf16), threadIdx.x, kMultiplierThreads);
    }
    commit_copies();
    wait_for_copies<0>();
    return staged;
  }

  __device__ void keep_staged(const Bf16*, const Context&, int) const {}
  __device__ float factor(int, const Context&) const { return 1; }
};

// Either of those, so that a layer's projections share one kernel and find its code at hand.
struct AnyInput {
  AnyInput(const NormedInput& input) : is_normed(true), normed(input) {}
  AnyInput(const PlainInput& input) : is_normed(false), plain(input) {}

  constexpr bool is_exclusive() const { return is_normed; }
  constexpr int stride() const { return is_normed ? normed.stride() : plain.stride(); }
  constexpr int bytes() const { return is_normed ? normed.bytes() : plain.bytes(); }

  __device__ const Bf16* wait_and_stage(Bf16* staged, Context& context) const {
    return is_normed ? normed.wait_and_stage(staged, context) : plain.wait_and_stage(staged, context);
  }
  __device__ void keep_staged(const Bf16* staged, const Context& context, int thread) const {
    normed.keep_staged(staged, context, thread);
  }
  __device__ float factor(int row, const Context& context) const {
    return is_normed ? normed.factor(row, context) : 1;
  }

  bool is_normed;
  NormedInput normed{};
  PlainInput plain{};
};

// What a block does whatever its ring holds. `shared` is the memory that follows the ring.
template <typename Product>
class Roles {
 protected:
  using Routes = typename Product::Routes;
  static constexpr bool kIsRouted = Product::kRouting != Routing::kNone;
  static_assert(sizeof(Routes) <= kRoutesBytes);

  __device__ Roles(const Product& product, char* shared)
      : product_(product),
        context_(*reinterpret_cast<Context*>(shared)),
        routes_(*reinterpret_cast<Routes*>(&context_ + 1)),
        parts_(reinterpret_cast<float2*>(reinterpret_cast<char*>(&routes_) + kRoutesBytes)) {
    if (threadIdx.x < 2) {
      context_.parts_written[threadIdx.x].init(kMultipliers);
      context_.parts_read[threadIdx.x].init(kFinishers);
    }
    if constexpr (kIsRouted) product.clear(routes_);
    if (threadIdx.x == 0) context_.routed.init(kMultipliers);
  }

  __device__ int wait_for_tiles() {
    if constexpr (kIsRouted) context_.routed.wait(0);
    return product_.num_tiles(routes_);
  }

  // For fetchers, to sleep rather than spin.
  __device__ void route() {
    if constexpr (Product::kRouting == Routing::kAfterWait) wait_for_predecessor();
  }

  __device__ Bf16* staged() const {
    return reinterpret_cast<Bf16*>(reinterpret_cast<char*>(parts_) + parts_bytes(product_.num_tokens));
  }

  // For multipliers.
  __device__ const Bf16* wait_and_stage() {
    if constexpr (kIsRouted) {
      if constexpr (Product::kRouting == Routing::kAfterWait) {
        wait_and_release();
        product_.input.request_kept(staged(), context_);
      }
      product_.route(routes_);
      context_.routed.arrive_as_warp();
    }
    const Bf16* rows = product_.input.wait_and_stage(staged(), context_);
    sync_some<2, kThreads - kFetcherThreads>();
    return rows;
  }

  // write(parts of a token, i) stores this lane's sums i and i + 2.
  template <typename Write>
  __device__ void hand_over(const StageCursor& set, int warp, Write write) {
    context_.parts_read[set.index].wait(set.parity ^ 1);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * (lane_index() % 4) + i;
      const int at = ((set.index * kMultipliers + warp) * product_.num_tokens + token) * 8;
      if (token < product_.num_tokens) write(parts_ + at, i);
    }
    context_.parts_written[set.index].arrive_as_warp();
  }

  // For finishers, of which each has rows `row` and `row + 8` of one token.
  struct Share {
    int token;
    int row;
    bool is_own;  // spare threads repeat another's share
    float factor;
  };

  __device__ Share wait_for_share() {
    const int thread = threadIdx.x - kMultiplierThreads - kFetcherThreads;
    const int own = min(thread, 8 * product_.num_tokens - 1);
    if constexpr (Product::kRouting == Routing::kAfterWait)
      product_.prefetch_while_routing(thread / kWarpSize);
    wait_for_predecessor();
    sync_some<2, kThreads - kFetcherThreads>();
    product_.input.keep_staged(staged(), context_, thread);
    return {own / 8, own % 8, own == thread, product_.input.factor(own / 8, context_)};
  }

  __device__ float2 add_up(StageCursor& set, const Share& share) {
    context_.parts_written[set.index].wait(set.parity);
    float2 total{};
#pragma unroll
    for (int from = 0; from < kMultipliers; ++from) {
      const float2 part =
          parts_[((set.index * kMultipliers + from) * product_.num_tokens + share.token) * 8 + share.row];
      total = {total.x + part.x, total.y + part.y};
    }
    context_.parts_read[set.index].arrive_as_warp();
    set.advance();
    return {total.x * share.factor, total.y * share.factor};
  }

  __device__ void finish_tiles() {
    const Share share = wait_for_share();
    const int num_tiles = wait_for_tiles();
    StageCursor set{2};
#pragma unroll 1
    for (int tile = blockIdx.x; tile < num_tiles; tile += gridDim.x) {
      const auto write = product_.finisher(tile, share.token, share.row, routes_);
      const float2 total = add_up(set, share);
      if (share.is_own) write(total.x, total.y);
    }
  }

  const Product& product_;
  Context& context_;
  Routes& routes_;
  float2* parts_;  // [set, multiplier, token, row]
};

// For row-major weights, with a gate and an up projection in one format.
template <typename Product>
class Block : Roles<Product> {
  using Roles<Product>::product_;
  using Roles<Product>::context_;
  using Roles<Product>::routes_;

 public:
  __device__ Block(const Product& product, int depth, char* shared)
      : Roles<Product>(product, shared + depth * sizeof(Stage)),
        depth_(depth),
        ring_(reinterpret_cast<Stage*>(shared)) {
    if (threadIdx.x < kMostDepth) {
      context_.filled[threadIdx.x].init(kFetcherThreads + kFetchers);
      context_.emptied[threadIdx.x].init(kMultipliers);
    }
    __syncthreads();
  }

  __device__ void fetch() {
    const int thread = threadIdx.x - kMultiplierThreads;
    this->route();
    const int num_tiles = this->wait_for_tiles();
    StageCursor stage{depth_};
#pragma unroll 1
    for (int tile = blockIdx.x; tile < num_tiles; tile += gridDim.x) {
      const int num_strips = product_.num_strips(tile, 0, routes_);
#pragma unroll 1
      for (int first = 0; first < num_strips; first += kStageStrips, stage.advance()) {
        const int own = thread / 8;
        const Strip strip = find_strip(tile, min(first + own, num_strips - 1));
        if (stage.parity == 1) wait_for_predecessor();  // to sleep rather than spin
        context_.emptied[stage.index].wait(stage.parity ^ 1);
        if (first + own < num_strips)
          request(strip, thread % 8, ring_[stage.index][own], context_.headers[stage.index][own]);
        context_.filled[stage.index].arrive_after_copies();
        context_.filled[stage.index].arrive_as_warp();
      }
    }

    commit_copies();
    wait_for_copies<0>();
  }

  __device__ void multiply() {
    const int warp = warp_index();
    const int own_token = min(lane_index() / 4, product_.num_tokens - 1);
    const Bf16* row = this->wait_and_stage() + own_token * product_.input.stride();
    const int num_tiles = this->wait_for_tiles();
    const auto input = [&](int offset) { return product_.find_input(row, own_token, offset, routes_); };

    StageCursor stage{depth_};
    StageCursor set{2};
#pragma unroll 1
    for (int tile = blockIdx.x; tile < num_tiles; tile += gridDim.x, set.advance()) {
      float sums[4] = {};
      for (int left = product_.num_strips(tile, 0, routes_); left > 0;
           left -= kStageStrips, stage.advance()) {
        context_.filled[stage.index].wait(stage.parity);
#pragma unroll 1
        for (int own = warp; own < min(left, kStageStrips); own += kMultipliers) {
          multiply_strip(ring_[stage.index][own], context_.headers[stage.index][own], input, sums);
        }
        context_.emptied[stage.index].arrive_as_warp();
      }
      this->hand_over(set, warp, [&](float2* parts, int i) {
        parts[lane_index() / 4] = {sums[i], sums[i + 2]};
      });
    }
  }

  __device__ void finish() { this->finish_tiles(); }

 private:
  __device__ Strip find_strip(int tile, int index) const {
    const StripPlace upper = product_.place(tile, 0, index, routes_);
    if constexpr (Product::kIsGated) {
      return make_strip(upper, product_.place(tile, 1, index, routes_).weights, upper.row);
    } else {
      Strip strip = make_strip(upper, upper.weights, upper.row + 8);
      if constexpr (!Roles<Product>::kIsRouted) strip.num_rows = upper.weights.rows - upper.row;
      return strip;
    }
  }

  int depth_;
  Stage* ring_;
};

template <typename Block, typename Product, typename Ring>
__global__ void __launch_bounds__(kThreads, 2)
    kernel(const __grid_constant__ Product product, const __grid_constant__ Ring ring) {
  extern __shared__ __align__(128) char shared[];
  if constexpr (Product::kRouting != Routing::kAfterWait) release_successor();
  Block block(product, ring, shared);
  const int warp = warp_index();
  if (warp < kMultipliers) {
    block.multiply();
  } else if (warp < kMultipliers + kFetchers) {
    block.fetch();
  } else {
    block.finish();
  }
}

// Normed and plain inputs take turns in a layer. An SM holds one block of each, so that one stage fetches its
// weights during the stage before.
template <typename Product>
void run(const Gpu& gpu, const Product& product) {
  const bool is_exclusive = product.input.is_exclusive() && 2 * product.most_tiles > gpu.num_sms;
  const int share = is_exclusive ? gpu.exclusive_shared_bytes() : gpu.companion_shared_bytes();
  const auto bytes = [&](int depth) {
    return shared_bytes(depth, product.num_tokens, product.input.bytes());
  };
  const int depth = bytes(kMostDepth) <= share ? kMostDepth : kLeastDepth;
  // A last round of a few tiles cannot keep memory busy, so with few rounds fewer blocks take equal shares.
  const int num_rounds = ceil_div(product.most_tiles, gpu.num_sms);
  const dim3 grid(is_exclusive ? std::min(product.most_tiles, gpu.num_sms)
                               : ceil_div(product.most_tiles, num_rounds));
  launch<kernel<Block<Product>, Product, int>>(
      gpu, {grid, kThreads, std::max(bytes(depth), is_exclusive ? share : 0)}, product, depth);
}

}  // namespace qwick::cuda::few_rows
