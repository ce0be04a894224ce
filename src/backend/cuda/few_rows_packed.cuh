#pragma once

// Few-row products whose weights are packed, or of mixed formats. A strip is 16 rows of one matrix, so a
// block takes two gated tiles at once: first their gate, and then their up projection. The block's strips,
// tile after tile, go to the multipliers in turn, and each has a slot of the ring to itself.

#include "backend/cuda/few_rows_kernel.cuh"
#include "backend/cuda/integer_decode.cuh"

namespace qwick::cuda::few_rows {

struct alignas(128) Slot {
  StripHeader header;
  float row_scales[kTileRows];
  Barrier filled;
  Barrier emptied;
  int num_steps;

  __device__ char* bytes() { return reinterpret_cast<char*>(this + 1); }
};

// Shared memory is the slots, the multipliers' scales, the codebooks, and then what Roles has.
struct PackedRing {
  static constexpr int kMostDepth = 8;
  static constexpr int kLeastBytes = 48 << 10;  // that keep memory busy

  int slot_bytes = 0;
  Points points;
  int depth = 0;  // slots for each multiplier

  explicit PackedRing(std::span<const Weights> all) {
    for (const Weights& weights : all) {
      if (weights.rows == 0) continue;
      const int bytes = is_packed(weights.format) ? weights.block_bytes : sizeof(StripBytes);
      slot_bytes = std::max<int>(slot_bytes, sizeof(Slot) + round_up<int>(bytes, alignof(Slot)));
      points.add(weights);
    }
  }

  constexpr int scales_offset() const { return depth * kMultipliers * slot_bytes; }
  constexpr int points_offset() const { return scales_offset() + kMultipliers * sizeof(packed::BlockScales); }

  int shared_bytes(int with_depth, int num_tokens, int input_bytes) const {
    return kMultipliers * (with_depth * slot_bytes + sizeof(packed::BlockScales)) + points.bytes +
           few_rows::shared_bytes(0, num_tokens, input_bytes);
  }

  // Half an SM, if that holds a good ring.
  static int room(const Gpu& gpu) {
    return gpu.companion_shared_bytes() >= 2 * kLeastBytes ? gpu.companion_shared_bytes()
                                                           : gpu.block_shared_bytes;
  }

  int most_input_columns(const Gpu& gpu, int num_tokens) const {
    const int good_depth = ceil_div(kLeastBytes, kMultipliers * slot_bytes);
    const int spare = room(gpu) - shared_bytes(good_depth, num_tokens, staged_bytes(num_tokens, 0));
    return std::max<int>(spare / (num_tokens * int{sizeof(Bf16)}) / packed::kColumns, 4) * packed::kColumns;
  }
};

constexpr int kStripFetchers = 8;  // lanes

// Lanes hold rows 2 g and 2 g + 1 of a packed strip, so those of a row-major one are fetched in that order.
__device__ inline void request_row_major(const StripPlace& place, int piece, Slot& slot) {
  const Weights& weights = place.weights;
  const uint8_t* source = weights.at(place.row, place.index) + 16 * piece;
  const int num_rows = weights.rows - place.row;
  const int row_bytes = weights.row_bytes;
#pragma unroll
  for (int row = 0; row < kTileRows; ++row, source += row_bytes) {
    if (row < num_rows) stream_async_16(slot.bytes() + piece_offset(row / 2 + row % 2 * 8, piece), source);
  }
  if (weights.format == WeightFormat::kFp8Block && piece < 2) {
    copy_async_4(piece == 0 ? &slot.header.upper_scale : &slot.header.lower_scale,
                 weights.scale_at(place.row, place.index));
  }
}

// kStripFetchers lanes fetch a strip, once its slot is empty.
__device__ inline void request(const StripPlace& place, int piece, Slot& slot, int parity) {
  const Weights& weights = place.weights;
  const WeightFormat format = weights.format;
  const int first_column = place.index * (is_packed(format) ? packed::kColumns : weights.strip_columns());
  const int num_steps = min(packed::kSteps, (weights.columns() - first_column) / packed::kStepColumns);
  const uint8_t* block = weights.block_at(place.row, place.index);
  const int block_bytes = weights.block_bytes;
  slot.emptied.wait(parity ^ 1);
  if (piece == 0) {
    slot.header.format = format;
    slot.header.input_offset = place.input_offset + first_column;
    slot.num_steps = num_steps;
#if __CUDA_ARCH__ >= 900
    slot.filled.arrive_expecting(block_bytes);
    if (block_bytes > 0) {
      asm volatile(
          "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
          "[%3], policy;\n}" ::"r"(shared_address(slot.bytes())),
          "l"(block), "r"(block_bytes), "r"(slot.filled.address())
          : "memory");
    }
#else
    slot.filled.arrive();
#endif
  }
#if __CUDA_ARCH__ < 900
  for (int at = 16 * piece; at < block_bytes; at += 16 * kStripFetchers)
    stream_async_16(slot.bytes() + at, block + at);
#endif
  if (!is_packed(format)) request_row_major(place, piece, slot);
  if (has_row_scales(format)) {
    for (int row = piece; row < kTileRows; row += kStripFetchers) {
      copy_async_4(slot.row_scales + row, weights.scales + min(place.row + row, weights.rows - 1));
    }
  }
  slot.filled.arrive_after_copies();
}

// Adds a packed strip's product to `sums`. `input` is staged, and of the row that this lane names to
// ldmatrix.
template <WeightFormat kFormat>
__device__ void multiply_block(packed::Format<kFormat> format, int lane, Slot& slot, int num_steps,
                               const Bf16* input, packed::BlockScales& scales, const uint32_t* points,
                               float (&sums)[4]) {
  constexpr packed::Layout kLayout = packed::layout_of(kFormat);
  constexpr int kHeaderBytes = kLayout.header_bytes();
  constexpr int kStepBytes = kLayout.step_bytes();
  packed::decode_scales(format, lane, slot.bytes(), scales);
  float parts[2][4] = {};
  const auto add_step = [&](int step) {
    const Bf16* values = input + step * packed::kStepColumns;
    packed::StepWeights weights;
    packed::decode_step(format, lane, slot.bytes() + kHeaderBytes + step * kStepBytes, step, scales, points,
                        weights);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const uint4 operands = load_matrices(values + run * kRunValues);
      mma(parts[0], weights[2 * run], operands.x, operands.y);
      mma(parts[1], weights[2 * run + 1], operands.z, operands.w);
    }
  };
  // Steps that overlap hide their latency, but only the commonest formats are worth the code.
  constexpr bool kIsUnrolled = kFormat == WeightFormat::kInt4Group128 || kFormat == WeightFormat::kQ4K ||
                               kFormat == WeightFormat::kQ5K || kFormat == WeightFormat::kQ6K ||
                               kFormat == WeightFormat::kIq4Xs;
  constexpr bool kIsWhole = format_info(kFormat).block_values == packed::kColumns;
  if (kIsUnrolled && (kIsWhole || num_steps == packed::kSteps)) {
#pragma unroll
    for (int step = 0; step < packed::kSteps; ++step) add_step(step);
  } else {
    __builtin_assume(num_steps > 0);
#pragma unroll 1
    for (int step = 0; step < num_steps; ++step) add_step(step);
  }
  const float2 row_scales =
      has_row_scales(kFormat) ? load_as<float2>(slot.row_scales + lane / 4 * 2) : float2{1, 1};
#pragma unroll
  for (int i = 0; i < 4; ++i)
    sums[i] += (parts[0][i] + parts[1][i]) * (packed::kRebias * (i < 2 ? row_scales.x : row_scales.y));
}

template <typename Product>
class PackedBlock : Roles<Product> {
  using Roles<Product>::product_;
  using Roles<Product>::routes_;

 public:
  static constexpr int kSides = Product::kIsGated ? 2 : 1;  // and the tiles that a block takes at once

  __device__ PackedBlock(const Product& product, const PackedRing& ring, char* shared)
      : Roles<Product>(product, shared + ring.points_offset() + ring.points.bytes),
        ring_(ring),
        shared_(shared) {
    if (threadIdx.x < kMultipliers * ring.depth) {
      slot(threadIdx.x).filled.init(kStripFetchers + 1);
      slot(threadIdx.x).emptied.init(1);
#if __CUDA_ARCH__ >= 900
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  __device__ void fetch() {
    const int thread = threadIdx.x - kMultiplierThreads;
    this->route();
    const int num_tiles = this->wait_for_tiles();
    // No more strips go at once than there are slots, so nobody waits for a slot two turns ahead.
    const int num_slots = kMultipliers * ring_.depth;
    const int at_once = min(kFetcherThreads / kStripFetchers, num_slots);
    int index = thread / kStripFetchers;
    StageCursor turn{num_slots, index};
    int side = 0;
    for (int tile = index < at_once ? kSides * blockIdx.x : num_tiles;; index += at_once) {
      while (tile < num_tiles && index >= product_.num_strips(tile, side, routes_)) {
        index -= product_.num_strips(tile, side, routes_);
        side = (side + 1) % kSides;
        if (side == 0) tile += kSides * gridDim.x;
      }
      if (__all_sync(kAllLanes, tile >= num_tiles)) break;
      if (tile >= num_tiles) continue;
      if (turn.parity == 1) wait_for_predecessor();  // to sleep rather than spin
      request(product_.place(tile, side, index, routes_), thread % kStripFetchers, slot(turn.index),
              turn.parity);
      turn.index += at_once;
      if (turn.index >= num_slots) turn = {num_slots, turn.index - num_slots, turn.parity ^ 1};
    }
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ void multiply() {
    const int warp = warp_index();
    auto& scales = reinterpret_cast<packed::BlockScales*>(shared_ + ring_.scales_offset())[warp];
    auto* points = reinterpret_cast<uint32_t*>(shared_ + ring_.points_offset());
    copy_async(points, ring_.points.values, ring_.points.bytes, threadIdx.x, kMultiplierThreads);
    commit_copies();
    wait_for_copies<0>();
    const Bf16* rows = this->wait_and_stage();
    __builtin_assume(__isShared(rows));
    const auto input = [&](int token, int offset) {
      token = min(token, product_.num_tokens - 1);
      return product_.find_input(rows + token * product_.input.stride(), token, offset, routes_);
    };

    StageCursor turn{ring_.depth};
    StageCursor set{2};
    const int num_tiles = this->wait_for_tiles();
    int index = warp;  // of this warp's next strip
    for (int tile = kSides * blockIdx.x; tile < num_tiles; tile += kSides * gridDim.x) {
#pragma unroll 1
      for (int side = 0; side < kSides; ++side, set.advance()) {
        const int num_strips = product_.num_strips(tile, side, routes_);
        float sums[4] = {};
        for (; index < num_strips; index += kMultipliers, turn.advance()) {
          Slot& own = slot(turn.index * kMultipliers + warp);
          own.filled.wait(turn.parity);
          const StripHeader header = own.header;
          const int num_steps = own.num_steps;
          if (is_packed(header.format)) {
            const Bf16* values = input(lane_index() % 8, header.input_offset) + lane_index() / 8 * 8;
            packed::with_format(header.format, [&](auto format, int lane) {
              multiply_block(format, lane, own, num_steps, values, scales, points, sums);
            });
          } else {
            multiply_strip(
                *reinterpret_cast<StripBytes*>(own.bytes()), header,
                [&](int offset) { return input(lane_index() / 4, offset); }, sums);
          }
          own.emptied.arrive_as_warp();
        }
        index -= num_strips;
        this->hand_over(set, warp, [&](float2* parts, int i) {
          float* at = &parts[lane_index() / 4 * 2 % 8].x + lane_index() / 16;
          at[0] = sums[i];
          at[2] = sums[i + 2];
        });
      }
    }
  }

  __device__ void finish() {
    if constexpr (!Product::kIsGated) return this->finish_tiles();
    const auto share = this->wait_for_share();
    const int num_tiles = this->wait_for_tiles();
    StageCursor set{2};
    for (int tile = 2 * blockIdx.x; tile < num_tiles; tile += 2 * gridDim.x) {
      const auto write_upper = product_.finisher(tile, share.token, share.row, routes_);
      const auto write_lower = product_.finisher(tile + 1, share.token, share.row, routes_);
      const float2 gate = this->add_up(set, share);
      const float2 up = this->add_up(set, share);
      if (!share.is_own) continue;
      write_upper(gate.x, up.x);
      write_lower(gate.y, up.y);
    }
  }

 private:
  __device__ Slot& slot(int index) const {
    return *reinterpret_cast<Slot*>(shared_ + index * ring_.slot_bytes);
  }

  const PackedRing& ring_;
  char* shared_;
};

// Blocks share SMs as those of `run` do. The input must be staged.
template <typename Product>
void run_packed(const Gpu& gpu, const Product& product, PackedRing ring) {
  const int num_blocks = std::min(product.most_tiles / PackedBlock<Product>::kSides, gpu.num_sms);
  const auto bytes = [&](int depth) {
    return ring.shared_bytes(depth, product.num_tokens, product.input.bytes());
  };
  const int room = bytes(2) <= PackedRing::room(gpu) ? PackedRing::room(gpu) : gpu.block_shared_bytes;
  ring.depth = std::clamp((room - bytes(0)) / (kMultipliers * ring.slot_bytes), 1, PackedRing::kMostDepth);
  const bool is_exclusive = decltype(product.input)::kIsExclusive && 2 * num_blocks > gpu.num_sms;
  const int shared_bytes = std::max(bytes(ring.depth), is_exclusive ? gpu.exclusive_shared_bytes() : 0);
  launch<kernel<PackedBlock<Product>, Product, PackedRing>>(gpu, {dim3(num_blocks), kThreads, shared_bytes},
                                                            product, ring);
}

}  // namespace qwick::cuda::few_rows
