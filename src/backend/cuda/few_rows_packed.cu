// Few-row products whose weights are packed, or of mixed formats.

#include "backend/cuda/few_rows_strip.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/integer_decode.cuh"

namespace qwick::cuda::few_rows {
namespace {

#if __CUDA_ARCH__ >= 900
constexpr bool kHasCopyEngine = true;
#else
constexpr bool kHasCopyEngine = false;
#endif

// A packed strip's product. `input` is staged, and of the row that this lane names to
// ldmatrix.
template <WeightFormat kFormat>
__device__ float4 multiply_block(packed::Format<kFormat> format, int lane, const char* block, int num_steps,
                                 const Bf16* input, packed::BlockScales& scales, const uint32_t* points) {
  constexpr packed::Layout kLayout = packed::layout_of(kFormat);
  constexpr int kHeaderBytes = kLayout.header_bytes();
  constexpr int kStepBytes = kLayout.step_bytes();
  constexpr int kBlockBytes = kLayout.block_bytes();
  packed::decode_scales<kFormat, 1>(format, lane, {block}, &scales);
  float sums[4] = {};
  const auto add_step = [&](int step) {
    const Bf16* values = input + step * packed::kStepColumns;
    packed::StepWeights weights;
    packed::decode_step(format, lane, block + kHeaderBytes + step * kStepBytes, step, scales, points,
                        weights);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const uint4 operands = load_matrices(values + run * kRunValues);
      mma(sums, weights[2 * run], operands.x, operands.y);
      mma(sums, weights[2 * run + 1], operands.z, operands.w);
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
      has_row_scales(kFormat) ? load_as<float2>(block + kBlockBytes + lane / 4 * 8) : float2{1, 1};
  return float4{sums[0], sums[1], sums[2], sums[3]} *
         (float4{row_scales.x, row_scales.x, row_scales.y, row_scales.y} * packed::kRebias);
}

// The formats that are narrow and common enough for multiply_lone_row to be worth its code.
constexpr bool has_lone_row_kernel(WeightFormat format) {
  using enum WeightFormat;
  return format == kInt4Group32 || format == kInt4Group128 || format == kQ40 ||
         (format >= kQ2K && format <= kQ6K) || format == kIq4Xs || format == kMxfp4;
}

// The same for a whole block and a lone row, in half the instructions. The tensor cores' eight columns are
// the block's eight runs, so the bytes go in unscaled, and each lane gets the sums of the runs whose scales
// it has.
template <WeightFormat kFormat>
__device__ float4 multiply_lone_row(packed::Format<kFormat>, int lane, const char* block, const Bf16* input) {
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
    packed::decode_bytes<kFormat>(lane, block + kHeaderBytes + step * kStepBytes, nullptr, bytes);
    float parts[kHalves][4] = {};
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      mma(parts[0], bytes[2 * run], runs[run].x, runs[run].y);
      mma(parts[kHalves - 1], bytes[2 * run + 1], runs[run].z, runs[run].w);
    }
    if (step == 0 || lane % 4 == step) memcpy(products, parts, sizeof(parts));
  }
  float2 sums{};
  constexpr float kUnlift = 0x1p133 / kLift;
  packed::find_scales<kFormat>(
      lane, block, kUnlift, 1, [&](int half, int quarter, packed::Scale<kFormat> scale) {
        float& sum = quarter % 2 == 0 ? sums.x : sums.y;
        const float product = products[half][quarter % 2 * 2 + quarter / 2];
        const float value_sum = value_sums[half][quarter / 2];
        sum += scale.kHasMinimum
                   ? product * scale.factor + value_sum * scale.minimum
                   : (product - value_sum * (scale.zero * scale.byte_size / kUnlift)) * scale.factor;
      });
  return {lane_sum<4>(sums.x), 0, lane_sum<4>(sums.y), 0};
}

class PackedStrips {
 public:
  static constexpr bool kIsPacked = true;

  // `own` memory is the codebooks, then each multiplier's scales.
  __device__ PackedStrips(const Ring& ring, char* own, int warp)
      : points_(reinterpret_cast<uint32_t*>(own)),
        scales_(reinterpret_cast<packed::BlockScales*>(own + ring.points.bytes)[warp]) {
    copy_async(own, ring.points.values, ring.points.bytes, threadIdx.x, kMultiplierThreads);
    commit_copies();
    wait_for_copies<0>();
  }

  // Row scales go after the block.
  __device__ static void request(const StripPlace& place, bool, int piece, unsigned lanes, const Slot& slot) {
    const Weights& weights = place.weights;
    SlotHeader& header = *slot.header;
    const uint8_t* block = weights.block_at(place.row, place.index);
    header.num_steps =
        min(packed::kColumns, weights.columns() - place.index * packed::kColumns) / packed::kStepColumns;
    if (!is_packed(weights.format)) {
      request_rows<2>(place, weights, place.row + 1, piece, slot);
    } else if (!kHasCopyEngine) {
      copy_async(slot.bytes, block, weights.block_bytes, piece, kStripLanes);
    }
    if (has_row_scales(weights.format)) {
      for (const int row : {piece, piece + kStripLanes})
        copy_async_4(slot.bytes + weights.block_bytes + 4 * row,
                     weights.scales + min(place.row + row, weights.rows - 1));
    }
    header.filled.arrive_after_copies();
    __syncwarp(lanes);
    if (piece != 0) return;
    if (!kHasCopyEngine || !is_packed(weights.format)) return header.filled.arrive();
    if constexpr (kHasCopyEngine) {
      fence_async_proxy();  // the slot's last product was an ordinary write
      header.filled.arrive_expecting(weights.block_bytes);
      copy_bytes(slot.bytes, block, weights.block_bytes, header.filled, streaming_policy());
    }
  }

  __device__ void multiply(Turns& turns, const Bf16* rows, const Bf16* zeros, int num_tokens) const {
    const int lane = kept_lane_index();
    const auto input = [&](int token) {
      const int offset = turns.slot().header->input_offsets[token];
      return offset == kNoInput ? zeros : rows + offset;
    };
    for (bool has_strip = turns.wait(); has_strip;) {
      const WeightFormat format = turns.slot().header->format;
      const int num_steps = turns.slot().header->num_steps;
      if (num_tokens == 1 && num_steps == packed::kSteps && has_lone_row_kernel(format)) {
        // Choosing the format takes as long as such a strip does, so the loop is inside.
        packed::with_format(
            format, lane, [&](auto known, int own_lane) __attribute__((always_inline)) {
              if constexpr (has_lone_row_kernel(decltype(known)::value)) {
#pragma unroll 1
                do {
                  turns.hand_over(
                      multiply_lone_row(known, own_lane, turns.slot().bytes, input(0) + own_lane / 8 * 8));
                  has_strip = turns.wait();
                } while (has_strip && turns.slot().header->format == known &&
                         turns.slot().header->num_steps == packed::kSteps);
              }
            });
        continue;
      }
      float4 product;
      if (is_packed(format)) {
        const Bf16* values = input(lane % 8) + lane / 8 * 8;
        packed::with_format(
            format, lane, [&](auto known, int own_lane) __attribute__((always_inline)) {
              product =
                  multiply_block(known, own_lane, turns.slot().bytes, num_steps, values, scales_, points_);
            });
      } else {
        product = multiply_rows(turns.slot(), lane, rows);
      }
      turns.hand_over(product);
      has_strip = turns.wait();
    }
  }

 private:
  const uint32_t* points_;
  packed::BlockScales& scales_;
};

Ring ring_for(std::span<const Weights> all) {
  Ring ring{.multiplier_bytes = sizeof(packed::BlockScales)};
  for (const Weights& weights : all) {
    if (weights.rows == 0) continue;
    const int scale_bytes = has_row_scales(weights.format) ? kTileRows * sizeof(float) : 0;
    const int bytes = is_packed(weights.format) ? weights.block_bytes + scale_bytes : kRowMajorSlotBytes;
    ring.slot_bytes = std::max(ring.slot_bytes, round_up(bytes, kStripBytes));
    ring.points.add(weights);
  }
  return ring;
}

}  // namespace

int packed_ring_bytes(std::span<const Weights> weights) { return ring_for(weights).least_good_bytes(); }

int least_packed_ring_bytes(std::span<const Weights> weights) {
  return ring_for(weights).bytes(Ring::kLeastSlots);
}

void run_packed(const Gpu& gpu, const Product& product) {
  run<PackedStrips>(gpu, product, ring_for(product.weights));
}

}  // namespace qwick::cuda::few_rows
