// The delta rule token by token. A block holds one value head's stored state in registers, and changes it
// only when the ring is full. Until then a key or query meets the stored state and each entry of the ring
// apart.

#include <algorithm>

#include "backend/cuda/delta_parts.cuh"

namespace qwick::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kKeyLanes = 8;
static_assert(kWarps == kMaxShortRows);

// A thread's part of the state: four values by 16 keys.
class State {
 public:
  __device__ static int first_value() { return threadIdx.x / kKeyLanes * 4; }
  __device__ static int key(int part) { return 32 * part + threadIdx.x % kKeyLanes * 4; }

  __device__ void load(const DeltaHead& head) {
    for_each([&](float4& four, int value, int part) {
      four = __ldcs(reinterpret_cast<const float4*>(&head.state[first_value() + value][key(part)]));
    });
  }

  __device__ void store(DeltaHead& head) {
    for_each([&](float4& four, int value, int part) {
      __stcs(reinterpret_cast<float4*>(&head.state[first_value() + value][key(part)]), four);
    });
  }

  // This thread's share of the state's answer to a key or query.
  __device__ float4 read(const float* keys) {
    float sums[4] = {};
    for_each([&](float4& four, int value, int part) {
      sums[value] += dot(four, load_as<float4>(keys + key(part)));
    });
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  // Takes in positions [first, end). The newest goes first, so that the state is scaled only once.
  __device__ void fold(const RingEntry* ring, int first, int end) {
    float decay = 1;
#pragma unroll 1
    for (int i = first; i < end; ++i) decay *= ring[i % kRingTokens].decay;
    for_each([&](float4& four, int, int) { four = four * decay; });
    decay = 1;
#pragma unroll 1
    for (int i = end - 1; i >= first; --i) {
      const RingEntry& entry = ring[i % kRingTokens];
      const float4 values = load_as<float4>(entry.corrected_value + first_value()) * decay;
      const float own[4] = {values.x, values.y, values.z, values.w};
      for_each([&](float4& four, int value, int part) {
        four = four + load_as<float4>(entry.key + key(part)) * own[value];
      });
      decay *= entry.decay;
    }
  }

 private:
  template <typename Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int part = 0; part < 4; ++part) {
#pragma unroll
      for (int value = 0; value < 4; ++value) visit(parts_[value][part], value, part);
    }
  }

  float4 parts_[4][4] = {};
};

struct Shared {
  RingEntry ring[kRingTokens];  // with the step's own tokens
  float queries[kMaxShortRows][kDeltaHeadSize];
  float values[kMaxShortRows][kDeltaHeadSize];  // the outputs replace these
  float betas[kMaxShortRows];
  // For each token: how much of the stored state is left, and the overlap of its key and its query with the
  // key of each entry, oldest first, times how much of that entry is left.
  float state_decays[kMaxShortRows];
  float2 overlaps[kMaxShortRows][kRingTokens];

  __device__ RingEntry& entry(unsigned position) { return ring[position % kRingTokens]; }
};

// Warps 0 to 2 make the queries, keys and values, and warp 3 the gates. All that can be is done before the
// wait.
class InputMaker {
 public:
  __device__ InputMaker(const DeltaRule& rule, const ResolvedSequence& sequence, int head)
      : rule_(rule), sequence_(sequence), warp_(warp_index()), gate_weights_(rule, head) {
    if (warp_ >= 3) return;
    const int key_head = rule.shape.key_head_of(head);
    const int channel =
        warp_ * rule.shape.key_offset() + (warp_ == 2 ? head : key_head) * kDeltaHeadSize + 4 * lane_index();
    convolution_ = Convolution(rule.conv + channel * kConvTaps);
    source_ = rule.projected[sequence.first_row] + channel;
    if (warp_ == 2 || head == rule.shape.value_head_of(key_head, 0))
      kept_ = rule.conv_input(sequence.slot, 0) + channel;
#pragma unroll
    for (int i = 0; i < kConvTaps - 1; ++i)
      earlier_[i] = conv_input(rule, sequence, i + 1 - kConvTaps, channel);
    asm volatile("" : "+l"(source_), "+l"(kept_));
  }

  __device__ void make(Shared& shared) {
    const int lane = lane_index();
    if (warp_ < 3) return convolve(shared);
    if (warp_ > 3 || lane >= sequence_.num_rows) return;
    const Gates gates = gate_weights_.apply(rule_, sequence_.first_row + lane);
    shared.betas[lane] = gates.beta;
    shared.entry(sequence_.position + lane).decay = fast_exp2(gates.log_decay * kLog2E);
  }

 private:
  __device__ void convolve(Shared& shared) {
    uint2 next = __ldcg(reinterpret_cast<const uint2*>(source_));
#pragma unroll
    for (const uint2 bits : earlier_) convolution_.remember(bits);
#pragma unroll 1
    for (int token = 0; token < sequence_.num_rows; ++token) {
      const uint2 bits = next;
      source_ += rule_.projected.stride;
      if (token + 1 < sequence_.num_rows) next = __ldcg(reinterpret_cast<const uint2*>(source_));
      const unsigned position = sequence_.position + token;
      float4 values = convolution_.apply(bits);
      if (warp_ < 2) values = to_length(values, warp_ == 0 ? kQueryScale : 1);
      float* out = warp_ == 0   ? shared.queries[token]
                   : warp_ == 1 ? shared.entry(position).key
                                : shared.values[token];
      store_as(out + 4 * lane_index(), values);
      if (kept_ != nullptr)
        __stcg(reinterpret_cast<uint2*>(kept_ + position % kConvRingTokens * rule_.shape.conv_width()), bits);
    }
  }

  const DeltaRule& rule_;
  const ResolvedSequence& sequence_;
  int warp_;
  GateWeights gate_weights_;
  Convolution convolution_;
  uint2 earlier_[kConvTaps - 1];
  const Bf16* source_ = nullptr;
  Bf16* kept_ = nullptr;  // in the convolution's ring, unless another block writes these channels
};

// A warp takes two entries. The ring starts at position `first`.
__device__ void find_overlaps(const ResolvedSequence& sequence, int first, Shared& shared) {
  static_assert(kRingTokens == 2 * kWarps && 2 * kRingTokens == kWarpSize);
  const int warp = warp_index();
  const int lane = lane_index();
  const int own = lane % kRingTokens;
  const float own_decay = shared.entry(first + own).decay;
  const float4 keys[2] = {load_as<float4>(shared.entry(first + warp).key + 4 * lane),
                          load_as<float4>(shared.entry(first + warp + kWarps).key + 4 * lane)};
#pragma unroll 1
  for (int token = 0; token < sequence.num_rows; ++token) {
    const int last = sequence.position + token - first;
    const float4 key = load_as<float4>(shared.entry(first + last).key + 4 * lane);
    const float4 query = load_as<float4>(shared.queries[token] + 4 * lane);
    // Each half of the warp ends with the sums and the decay of one entry.
    const int half = lane / kRingTokens;
    const auto share_out = [&](float4 other) {
      const float sums[2] = {dot(keys[0], other), dot(keys[1], other)};
      return lane_sum<kRingTokens>((half == 0 ? sums[0] : sums[1]) +
                                   __shfl_xor_sync(kAllLanes, half == 0 ? sums[1] : sums[0], kRingTokens));
    };
    const int entry = warp + half * kWarps;
    float decays[2] = {own > entry && own <= last ? own_decay : 1, own <= last ? own_decay : 1};
#pragma unroll
    for (int step = 1; step < kRingTokens; step *= 2) {
#pragma unroll
      for (float& decay : decays) decay *= __shfl_xor_sync(kAllLanes, decay, step);
    }
    const float2 overlap{share_out(key) * decays[0], share_out(query) * decays[0]};
    if (own == 0) shared.overlaps[token][entry] = overlap;
    if (threadIdx.x == 0) shared.state_decays[token] = decays[1];
  }
}

__device__ float4 sum_over_keys(float4 own) {
  return {lane_sum<kKeyLanes>(own.x), lane_sum<kKeyLanes>(own.y), lane_sum<kKeyLanes>(own.z),
          lane_sum<kKeyLanes>(own.w)};
}

// Memory would idle while the blocks that fit the card work, so each fetches the state and ring of a later
// one.
__device__ void prefetch_for_block(const DeltaRule& rule, int block) {
  const int warp = threadIdx.x / kWarpSize;
  const int index = block / rule.shape.num_value_heads;
  if (lane_index() != 0 || index >= rule.step.counts->sequences) return;
  const ResolvedSequence sequence = rule.step.sequences[index];
  const DeltaHead& cached = rule.head(sequence.slot, block % rule.shape.num_value_heads);
  if (!sequence.is_short()) return;
  prefetch_to_l2(cached.state[warp * kDeltaHeadSize / kWarps], sizeof(cached.state) / kWarps);
#pragma unroll 1
  for (unsigned position = sequence.folded + warp; position < sequence.position; position += kWarps)
    prefetch_to_l2(&cached.ring[position % kRingTokens], sizeof(RingEntry));
}

// A few-row product's block leaves room for no more registers, and this must start beside one.
__global__ void __maxnreg__(112)
    recurrence_kernel(const __grid_constant__ DeltaRule rule, int num_sequences, int num_sms) {
  __shared__ Shared shared;
  release_successor();
  const int head = blockIdx.x % rule.shape.num_value_heads;
  const int index = blockIdx.x / rule.shape.num_value_heads;
  const ResolvedSequence sequence = rule.step.sequences[min(index, num_sequences - 1)];
  const int num_entries = sequence.position - sequence.folded;
  if (index >= rule.step.counts->sequences || (!sequence.is_short() && num_entries == 0)) {
    return wait_for_predecessor();
  }
  DeltaHead& cached = rule.head(sequence.slot, head);
  const int warp = warp_index();
  const int lane = lane_index();
#pragma unroll 1
  for (unsigned position = sequence.folded + warp; position < sequence.position; position += kWarps)
    copy_async(&shared.entry(position), &cached.ring[position % kRingTokens], sizeof(RingEntry), lane,
               kWarpSize);
  commit_copies();
  State state;
  InputMaker inputs(rule, sequence, head);
  if (warp == kWarps - 1) prefetch_to_l2(rule.norm_gain + 4 * lane);
  if (sequence.folded > 0) state.load(cached);
#pragma unroll 1
  for (int ahead = blockIdx.x < num_sms ? 1 : 2; ahead <= 2; ++ahead) {
    if (blockIdx.x + ahead * num_sms < gridDim.x) prefetch_for_block(rule, blockIdx.x + ahead * num_sms);
  }
  const int first = min(sequence.fold_until, sequence.position);
  if (first > sequence.folded) {
    wait_for_copies<0>();
    __syncthreads();
    state.fold(shared.ring, sequence.folded, first);
    state.store(cached);
    __syncthreads();
  }
  wait_for_predecessor();
  if (!sequence.is_short()) return;

  const int column = head * kDeltaHeadSize + 4 * lane;
  const bool has_row = warp < sequence.num_rows;
  const uint2 z =
      has_row ? load_as<uint2>(rule.projected[sequence.first_row + warp] + rule.shape.z_offset() + column)
              : uint2{};
  inputs.make(shared);
  wait_for_copies<0>();
  __syncthreads();
  const float4 gain = load_as<float4>(rule.norm_gain + 4 * lane);
  find_overlaps(sequence, first, shared);
  __syncthreads();

#pragma unroll 1
  for (int token = 0; token < sequence.num_rows; ++token) {
    const int last = sequence.position + token - first;
    RingEntry& entry = shared.entry(first + last);
    float4 recalled = state.read(entry.key) * shared.state_decays[token];
    float4 output = state.read(shared.queries[token]) * shared.state_decays[token];
#pragma unroll
    for (int i = 0; i < kRingTokens; i += kKeyLanes) {
      const int own = i + threadIdx.x % kKeyLanes;
      if (own >= last) continue;
      const float4 earlier =
          load_as<float4>(shared.entry(first + own).corrected_value + State::first_value());
      recalled = recalled + earlier * shared.overlaps[token][own].x;
      output = output + earlier * shared.overlaps[token][own].y;
    }
    float* value = shared.values[token] + State::first_value();
    const float4 corrected = (load_as<float4>(value) + sum_over_keys(recalled) * -1) * shared.betas[token];
    output = sum_over_keys(output) + corrected * shared.overlaps[token][last].y;
    RingEntry& kept = cached.ring[(sequence.position + token) % kRingTokens];
    __syncwarp();
    if (threadIdx.x % kKeyLanes == 0) {
      store_as(value, output);
      store_as(entry.corrected_value + State::first_value(), corrected);
      store_as(kept.corrected_value + State::first_value(), corrected);
    }
    if (warp == kWarps - 1) {
      store_as(kept.key + 4 * lane, load_as<float4>(entry.key + 4 * lane));
      if (lane == 0) kept.decay = entry.decay;
    }
    __syncwarp();
  }
  __syncthreads();
  if (has_row) {
    const float4 output = load_as<float4>(shared.values[warp] + 4 * lane);
    write_operands(rule.result, sequence.first_row + warp, column, gated_norm(output, gain, z, rule.epsilon));
  }
}

}  // namespace

void run_recurrence(const Gpu& gpu, const DeltaRule& rule, int num_sequences) {
  // With a block on every SM, idle or not, the next product's blocks get one place on each.
  const dim3 grid(std::max(rule.shape.num_value_heads * num_sequences, gpu.num_sms));
  launch<recurrence_kernel>(gpu, {grid, kThreads}, rule, num_sequences, gpu.num_sms);
}

}  // namespace qwick::cuda
