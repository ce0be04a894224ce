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
    const int spare =
        gpu.block_shared_bytes - shared_bytes(good_depth, num_tokens, staged_bytes(num_tokens, 0));
    return std::max<int>(spare / (num_tokens * int{sizeof(Bf16)}) / packed::kColumns, 4) * packed::kColumns;
  }
};

#if __CUDA_ARCH__ >= 900
constexpr bool kHasCopyEngine = true;
#else
constexpr bool kHasCopyEngine = false;
#endif

// What one lane works out about a strip, and then asks for.
class Request {
 public:
  __device__ explicit Request(const StripPlace& place)
      : format_(place.weights.format),
        block_(place.weights.block_at(place.row, place.index)),
        block_bytes_(place.weights.block_bytes) {
    const Weights& weights = place.weights;
    const int first_column = place.index * (is_packed(format_) ? packed::kColumns : weights.strip_columns());
    input_offset_ = place.input_offset + first_column;
    num_steps_ = min(packed::kColumns, weights.columns() - first_column) / packed::kStepColumns;
  }

  // Whether the whole warp must call copy_by_warp first.
  __device__ bool needs_warp() const {
    return !kHasCopyEngine || !is_packed(format_) || has_row_scales(format_);
  }

  __device__ void send(Slot& slot) const {
    slot.header.format = format_;
    slot.header.input_offset = input_offset_;
    slot.num_steps = num_steps_;
    if (!kHasCopyEngine || block_bytes_ == 0) return slot.filled.arrive();
#if __CUDA_ARCH__ >= 900
    slot.filled.arrive_expecting(block_bytes_);
    asm volatile(
        "{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy;\n"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], "
        "policy;\n}" ::"r"(shared_address(slot.bytes())),
        "l"(block_), "r"(block_bytes_), "r"(slot.filled.address())
        : "memory");
#endif
  }

 private:
  WeightFormat format_;
  const uint8_t* block_;
  int block_bytes_;
  int input_offset_;
  int num_steps_;
};

// What the copy engine does not bring. Lanes hold rows 2 g and 2 g + 1 of a packed strip, so those of a
// row-major one are fetched in that order.
__device__ inline void copy_by_warp(const StripPlace& place, Slot& slot) {
  const Weights& weights = place.weights;
  const int lane = lane_index();
  if (!is_packed(weights.format)) {
#pragma unroll
    for (int row = lane / 8; row < lane / 8 + kTileRows; row += 4) {
      copy_async_16(slot.bytes() + piece_offset(row / 2 + row % 2 * 8, lane % 8),
                    weights.at(min(place.row + row, weights.rows - 1), place.index) + lane % 8 * 16);
    }
  } else if (!kHasCopyEngine) {
    copy_async(slot.bytes(), weights.block_at(place.row, place.index), weights.block_bytes, lane, kWarpSize);
  }
  if (weights.format == WeightFormat::kFp8Block && lane < 2) {
    copy_async_4(lane == 0 ? &slot.header.upper_scale : &slot.header.lower_scale,
                 weights.scale_at(place.row, place.index));
  }
  if (has_row_scales(weights.format) && lane < kTileRows) {
    copy_async_4(slot.row_scales + lane, weights.scales + min(place.row + lane, weights.rows - 1));
  }
  // The slot is not filled before these have landed.
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(slot.filled.address()) : "memory");
  __syncwarp();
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
  packed::decode_scales<kFormat, 1>(format, lane, {slot.bytes()}, &scales);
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
  constexpr bool kIsUnrolled = kFormat == WeightFormat::kInt4Group128 || kFormat == WeightFormat::kQ4K;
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

// The formats that are narrow and common enough for multiply_lone_row to be worth its code.
constexpr bool has_lone_row_kernel(WeightFormat format) {
  using enum WeightFormat;
  return format == kInt4Group32 || format == kInt4Group128 || format == kQ40 ||
         (format >= kQ2K && format <= kQ6K) || format == kIq4Xs || format == kMxfp4;
}

// The same for a whole block and a lone row, in half the instructions. The tensor cores' eight columns are
// the block's eight runs, so the bytes go in unscaled, and each lane gets the sums of the runs whose scales
// it has. The four lanes of a pair of rows each add their part to `sums`.
template <WeightFormat kFormat>
__device__ void multiply_lone_row(packed::Format<kFormat>, int lane, Slot& slot, const Bf16* input,
                                  float2& sums) {
  constexpr packed::Layout kLayout = packed::layout_of(kFormat);
  constexpr int kHeaderBytes = kLayout.header_bytes();
  constexpr int kStepBytes = kLayout.step_bytes();
  constexpr int kHalves = kLayout.run_scales();
  constexpr uint32_t kOnes = 0x3f803f80;
  constexpr float kLift = 0x1p64F;  // keeps the sums of subnormal bytes normal
  constexpr uint32_t kLiftAndZero = float_to_bf16(kLift);
  const uint4 values = load_matrices(input + lane % 8 * kRunValues);
  float value_sums[kHalves][4] = {};
  mma(value_sums[0], {kOnes, kOnes, kOnes, kOnes}, values.x, values.y);
  mma(value_sums[kHalves - 1], {kOnes, kOnes, kOnes, kOnes}, values.z, values.w);
  uint4 runs[2];  // the even and the odd ones
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const uint32_t lift = lane / 4 % 2 == run ? kLiftAndZero : 0;
    runs[run] = {packed::scale_pair(values.x, lift), packed::scale_pair(values.y, lift),
                 packed::scale_pair(values.z, lift), packed::scale_pair(values.w, lift)};
  }
  float products[kHalves][4];
#pragma unroll
  for (int step = 0; step < packed::kSteps; ++step) {
    packed::StepWeights bytes;
    packed::decode_bytes<kFormat>(lane, slot.bytes() + kHeaderBytes + step * kStepBytes, nullptr, bytes);
    float parts[kHalves][4] = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      mma(parts[0], bytes[2 * run], runs[run].x, runs[run].y);
      mma(parts[kHalves - 1], bytes[2 * run + 1], runs[run].z, runs[run].w);
    }
    if (step == 0 || lane % 4 == step) memcpy(products, parts, sizeof(parts));
  }
  constexpr float kUnlift = 0x1p133 / kLift;
  packed::find_scales<kFormat>(
      lane, slot.bytes(), kUnlift, 1, [&](int half, int quarter, packed::Scale<kFormat> scale) {
        float& sum = quarter % 2 == 0 ? sums.x : sums.y;
        const float product = products[half][quarter % 2 * 2 + quarter / 2];
        const float value_sum = value_sums[half][quarter / 2];
        sum += scale.kHasMinimum
                   ? product * scale.factor + value_sum * scale.minimum
                   : (product - value_sum * (scale.zero * scale.byte_size / kUnlift)) * scale.factor;
      });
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
      slot(threadIdx.x).filled.init(1);
      slot(threadIdx.x).emptied.init(1);
#if __CUDA_ARCH__ >= 900
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
    __syncthreads();
  }

  // The warps take the strips in turn. A warp's lanes work out its next ones together, then send them in
  // order.
  __device__ void fetch() {
    const int warp = warp_index() - kMultipliers;
    const int lane = lane_index();
    this->route();
    const int num_tiles = this->wait_for_tiles();
    StageCursor turn{ring_.depth * kMultipliers / kFetchers};
    int index = warp;
    for (int tile = kSides * blockIdx.x; tile < num_tiles; tile = next_tile(tile)) {
#pragma unroll 1
      for (int side = 0; side < kSides; ++side) {
        const int num_strips = product_.num_strips(tile, side, routes_);
        while (index < num_strips) {
          const Request request(
              product_.place(tile, side, min(index + lane * kFetchers, num_strips - 1), routes_));
          const unsigned need_warp = __ballot_sync(kAllLanes, request.needs_warp());
#pragma unroll 1
          for (int sender = 0; sender < kWarpSize && index < num_strips; ++sender, index += kFetchers) {
            Slot& own = slot(turn.index * kFetchers + warp);
            if (turn.parity == 1 && turn.index == 0) wait_for_predecessor();  // to sleep rather than spin
            own.emptied.wait(turn.parity ^ 1);
            if ((need_warp >> sender & 1) != 0) copy_by_warp(product_.place(tile, side, index, routes_), own);
            if (lane == sender) request.send(own);
            __syncwarp();
            turn.advance();
          }
        }
        index -= num_strips;
      }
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

    const int lane = packed::kept(lane_index());
    __builtin_assume(lane >= 0 && lane < kWarpSize);
    const int num_tiles = this->wait_for_tiles();
    const bool is_lone = product_.num_tokens == 1;
    int tile = kSides * blockIdx.x;
    if (tile >= num_tiles) return;
    int side = 0;
    int num_strips = product_.num_strips(tile, side, routes_);
    int index = warp;
    StageCursor turn{ring_.depth};
    StageCursor set{2};
    float sums[4] = {};
    float2 lone_sums{};
    Slot* own = nullptr;
    StripHeader header;
    int num_steps = 0;  // stays 0 after the last strip

    // Hands over the sides that end before strip `index`, and waits for that.
    const auto find_strip = [&]() __attribute__((always_inline)) {
      num_steps = 0;
#pragma unroll 1
      while (index >= num_strips) {
        index -= num_strips;
        if (is_lone) {
          sums[0] += lane_sum<4>(lone_sums.x);
          sums[2] += lane_sum<4>(lone_sums.y);
        }
        this->hand_over(set, warp, [&](float2* parts, int i) {
          float* at = &parts[lane / 4 * 2 % 8].x + lane / 16;
          at[0] = sums[i];
          at[2] = sums[i + 2];
        });
        set.advance();
        sums[0] = sums[1] = sums[2] = sums[3] = lone_sums.x = lone_sums.y = 0;
        side = (side + 1) & (kSides - 1);
        if (side == 0) tile = next_tile(tile);
        if (tile >= num_tiles) return;
        num_strips = product_.num_strips(tile, side, routes_);
      }
      own = &slot(turn.index * kMultipliers + warp);
      own->filled.wait(turn.parity);
      header = own->header;
      num_steps = own->num_steps;
    };
    const auto next_strip = [&]() __attribute__((always_inline)) {
      __syncwarp();
      if (lane == 0) own->emptied.arrive();
      index += kMultipliers;
      turn.advance();
      find_strip();
    };

    for (find_strip(); num_steps > 0;) {
      if (is_lone && num_steps == packed::kSteps && has_lone_row_kernel(header.format)) {
        // Choosing the format takes as long as such a strip does, so the loop is inside.
        packed::with_format(
            header.format, lane, [&](auto format, int own_lane) __attribute__((always_inline)) {
              if constexpr (has_lone_row_kernel(decltype(format)::value)) {
#pragma unroll 1
                do {
                  const Bf16* values = product_.find_input(rows, 0, header.input_offset, routes_);
                  multiply_lone_row(format, own_lane, *own, values + own_lane / 8 * 8, lone_sums);
                  next_strip();
                } while (num_steps == packed::kSteps && header.format == format);
              }
            });
        continue;
      }
      if (is_packed(header.format)) {
        const Bf16* values = input(lane % 8, header.input_offset) + lane / 8 * 8;
        packed::with_format(
            header.format, lane, [&](auto format, int own_lane) __attribute__((always_inline)) {
              multiply_block(format, own_lane, *own, num_steps, values, scales, points, sums);
            });
      } else {
        multiply_strip(
            *reinterpret_cast<StripBytes*>(own->bytes()), header,
            [&](int offset) { return input(lane / 4, offset); }, sums);
      }
      next_strip();
    }
  }

  __device__ void finish() {
    if constexpr (!Product::kIsGated) return this->finish_tiles();
    const auto share = this->wait_for_share();
    const int num_tiles = this->wait_for_tiles();
    StageCursor set{2};
    for (int tile = 2 * blockIdx.x; tile < num_tiles; tile = next_tile(tile)) {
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
  // The first gated tiles are the shared expert's, which may be the widest. So later ones go to the blocks in
  // reverse, and theirs get the fewest.
  __device__ static int next_tile(int tile) {
    const int round = kSides * gridDim.x;
    return Product::kIsGated && tile < round ? 2 * round - kSides - tile : tile + round;
  }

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
  const bool is_exclusive = product.input.is_exclusive() && 2 * num_blocks > gpu.num_sms;
  const int shared_bytes = std::max(bytes(ring.depth), is_exclusive ? gpu.exclusive_shared_bytes() : 0);
  launch<kernel<PackedBlock<Product>, Product, PackedRing>>(gpu, {dim3(num_blocks), kThreads, shared_bytes},
                                                            product, ring);
}

}  // namespace qwick::cuda::few_rows
