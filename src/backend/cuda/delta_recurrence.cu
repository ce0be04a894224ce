// The delta rule token by token. A block holds one value head's state in registers. It brings the state up to
// date from the ring before it waits for its input, and writes it only when the ring is full.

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

  __device__ void scale(float factor) {
    for_each([&](float4& four, int, int) { four = four * factor; });
  }

  __device__ void add_outer(const float* keys, float4 values) {
    const float own[4] = {values.x, values.y, values.z, values.w};
    for_each([&](float4& four, int value, int part) {
      four = four + load_as<float4>(keys + key(part)) * own[value];
    });
  }

  // The state's answer to a key or query.
  __device__ float4 read(const float* keys) {
    float sums[4] = {};
    for_each([&](float4& four, int value, int part) {
      sums[value] += dot(four, load_as<float4>(keys + key(part)));
    });
    return {lane_sum<kKeyLanes>(sums[0]), lane_sum<kKeyLanes>(sums[1]), lane_sum<kKeyLanes>(sums[2]),
            lane_sum<kKeyLanes>(sums[3])};
  }

  // The newest entry goes first, so that the state is scaled only once.
  __device__ void replay(const RingEntry* entries, int count) {
    if (count == 0) return;
    float decay = 1;
    for (int i = 0; i < count; ++i) decay *= entries[i].decay;
    scale(decay);
    decay = 1;
    for (int i = count - 1; i >= 0; --i) {
      add_outer(entries[i].key, load_as<float4>(entries[i].corrected_value + first_value()) * decay);
      decay *= entries[i].decay;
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
  RingEntry ring[kRingTokens];
  float inputs[3][kMaxShortRows][kDeltaHeadSize];  // queries, keys, values; the outputs replace the values
  Gates gates[kMaxShortRows];
};

// The first channel of a head's queries, keys or values.
__device__ int first_channel(const DeltaShape& shape, int part, int head) {
  return part * shape.key_offset() + (part == 2 ? head : shape.key_head_of(head)) * kDeltaHeadSize;
}

// There are no registers to spare for these yet, and each would cost a trip to main memory of its own.
__device__ void prefetch_constants(const DeltaRule& rule, const ResolvedSequence& sequence, int head) {
  const int warp = threadIdx.x / kWarpSize;
  const int channel = first_channel(rule.shape, warp % 3, head) + 4 * lane_index();
  if (warp < 3) {
    prefetch_to_l2(rule.conv + channel * kConvTaps);
  } else if (warp < 6) {
    for (int back = 1; back < kConvTaps; ++back) {
      prefetch_to_l2(rule.conv_input(sequence.slot, max(sequence.position - back, 0)) + channel);
    }
  } else if (warp == 6) {
    prefetch_to_l2(rule.norm_gain + 4 * lane_index());
  } else {
    prefetch_to_l2((lane_index() % 2 == 0 ? rule.decay_rate : rule.dt_bias) + head);
  }
}

// Warps 0 to 2 make the queries, keys and values, and warp 3 the gates. They wait for the predecessor on the
// way.
__device__ void make_inputs(const DeltaRule& rule, const ResolvedSequence& sequence, int head,
                            Shared& shared) {
  const int warp = warp_index();
  const int lane = lane_index();
  if (warp >= 3) {
    const GateWeights weights(rule, head);
    wait_for_predecessor();
    if (warp == 3 && lane < sequence.num_rows)
      shared.gates[lane] = weights.apply(rule, sequence.first_row + lane);
    return;
  }
  const int channel = first_channel(rule.shape, warp, head) + 4 * lane;
  const bool keeps_inputs = warp == 2 || head == rule.shape.value_head_of(rule.shape.key_head_of(head), 0);
  Convolution convolution(rule.conv + channel * kConvTaps);
#pragma unroll
  for (int token = 1 - kConvTaps; token < 0; ++token)
    convolution.remember(conv_input(rule, sequence, token, channel));
  wait_for_predecessor();
  uint2 next = conv_input(rule, sequence, 0, channel);
  for (int token = 0; token < sequence.num_rows; ++token) {
    const uint2 bits = next;
    next = conv_input(rule, sequence, token + 1, channel);
    if (keeps_inputs) store_as(rule.conv_input(sequence.slot, sequence.position + token) + channel, bits);
    float4 values = convolution.apply(bits);
    if (warp < 2) values = to_length(values, warp == 0 ? kQueryScale : 1);
    store_as(&shared.inputs[warp][token][4 * lane], values);
  }
}

// A few-row product's block leaves room for no more registers, and this must start beside one.
__global__ void __maxnreg__(112)
    recurrence_kernel(const __grid_constant__ DeltaRule rule, int num_sequences, int sequences_at_once) {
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
  for (int i = warp; i < num_entries; i += kWarps) {
    copy_async(&shared.ring[i], &cached.ring[(sequence.folded + i) % kRingTokens], sizeof(RingEntry), lane,
               kWarpSize);
  }
  commit_copies();
  prefetch_constants(rule, sequence, head);
  State state;
  if (sequence.folded > 0) state.load(cached);
  // Memory would idle while the blocks that fit the card work, so each fetches the state of one that comes
  // later.
  if (const int later = index + sequences_at_once; lane == 0 && later < rule.step.counts->sequences) {
    const auto& later_state = rule.head(rule.step.sequences[later].slot, head).state;
    prefetch_to_l2(later_state[warp * kDeltaHeadSize / kWarps], sizeof(later_state) / kWarps);
  }
  wait_for_copies<0>();
  __syncthreads();
  const int num_folded = min(sequence.fold_until, sequence.position) - sequence.folded;
  state.replay(shared.ring, num_folded);
  if (num_folded > 0) state.store(cached);
  state.replay(shared.ring + num_folded, num_entries - num_folded);
  if (!sequence.is_short()) return wait_for_predecessor();

  const float4 gain = load_as<float4>(rule.norm_gain + 4 * lane);
  make_inputs(rule, sequence, head, shared);
  const int column = head * kDeltaHeadSize + 4 * lane;
  const bool has_row = warp < sequence.num_rows;
  const uint2 z =
      has_row ? load_as<uint2>(rule.projected[sequence.first_row + warp] + rule.shape.z_offset() + column)
              : uint2{};
  __syncthreads();

  for (int token = 0; token < sequence.num_rows; ++token) {
    const float* key = shared.inputs[1][token];
    float* value = shared.inputs[2][token] + State::first_value();
    const float decay = fast_exp2(shared.gates[token].log_decay * kLog2E);
    const float4 wanted = load_as<float4>(value);
    const float* query = shared.inputs[0][token];
    // The output comes from the old state, so that it need not wait for the update, which the last token
    // skips.
    const float overlap = lane_sum(dot(load_as<float4>(key + 4 * lane), load_as<float4>(query + 4 * lane)));
    const float4 corrected = (wanted + state.read(key) * -decay) * shared.gates[token].beta;
    const float4 output = state.read(query) * decay + corrected * overlap;
    if (token + 1 < sequence.num_rows) {
      state.scale(decay);
      state.add_outer(key, corrected);
    }
    RingEntry& entry = cached.ring[(sequence.position + token) % kRingTokens];
    __syncwarp();
    if (threadIdx.x % kKeyLanes == 0) {
      store_as(value, output);
      store_as(entry.corrected_value + State::first_value(), corrected);
    }
    if (warp == kWarps - 1) {
      store_as(entry.key + 4 * lane, load_as<float4>(key + 4 * lane));
      if (lane == 0) entry.decay = decay;
    }
  }
  __syncthreads();
  if (has_row) {
    const float4 output = load_as<float4>(&shared.inputs[2][warp][4 * lane]);
    write_operands(rule.result, sequence.first_row + warp, column, gated_norm(output, gain, z, rule.epsilon));
  }
}

}  // namespace

void run_recurrence(const Gpu& gpu, const DeltaRule& rule, int num_sequences) {
  // With a block on every SM, idle or not, the next product's blocks get one place on each.
  const dim3 grid(std::max(rule.shape.num_value_heads * num_sequences, gpu.num_sms));
  launch<recurrence_kernel>(gpu, {grid, kThreads}, rule, num_sequences,
                            ceil_div(2 * gpu.num_sms, rule.shape.num_value_heads));
}

}  // namespace qwick::cuda
