#pragma once

// The ring of slots through which a few-row block's strips pass, and its warps' ways through it.

#include <algorithm>

#include "backend/cuda/few_rows_input.cuh"

namespace qwick::cuda::few_rows {

constexpr int kFetchers = 3;  // warps
constexpr int kThreads = (kMultipliers + kFetchers + 1) * kWarpSize;
constexpr int kStripLanes = kFewRows;  // that fetch one strip
constexpr int kPassStrips = kFetchers * kWarpSize / kStripLanes;

struct alignas(16) SlotHeader {
  float upper_scale;  // of block FP8
  float lower_scale;
  WeightFormat format;
  int num_steps;                // of a packed strip
  int input_offsets[kFewRows];  // for each token; kNoInput if it meets zeros
  Barrier filled;
  Barrier multiplied;
  Barrier emptied;
};

struct Slot {
  SlotHeader* header;
  char* bytes;

  // Once multiplied: a fragment, as mma.cuh describes it.
  __device__ float4& product() const { return reinterpret_cast<float4*>(bytes)[lane_index()]; }
};

// Shared memory is the slots' bytes, their headers, what Strips wants for itself, a Context and the input.
struct Ring {
  // Fetchers could lap each other in a shorter ring.
  static constexpr int kLeastSlots = kPassStrips;
  static constexpr int kShortRun = 8;
  static_assert(kShortRun + kWarpSize / kStripLanes <= kLeastSlots);

  int slot_bytes = 0;
  int multiplier_bytes = 0;  // Strips' own, for each multiplier
  Points points;
  int num_multipliers = 0;
  int num_slots = 0;  // a multiple of that, and at least twice it
  int short_run = 0;  // slots that the finisher frees at once
  int own_offset = 0;
  int context_offset = 0;

  // At most, and without the input.
  int bytes(int with_slots) const {
    return with_slots * (slot_bytes + sizeof(SlotHeader)) +
           std::min(with_slots / 2, kMultipliers) * multiplier_bytes + points.bytes + sizeof(Context);
  }

  // With the fewest slots that keep memory busy.
  int least_good_bytes() const { return bytes(std::max(ceil_div(48 << 10, slot_bytes), kLeastSlots)); }

  // Gives up a multiplier rather than a whole lap of slots.
  void fit(int room) {
    int most_slots = 4 * kMultipliers;
    while (most_slots > kLeastSlots && bytes(most_slots) > room) --most_slots;
    const int depth = std::max((most_slots + 1) / kMultipliers, 2);
    num_multipliers = std::min(most_slots / depth, kMultipliers);
    num_slots = depth * num_multipliers;
    short_run = num_slots < 2 * kMultipliers ? kShortRun / 2 : kShortRun;
    own_offset = num_slots * (slot_bytes + sizeof(SlotHeader));
    context_offset = own_offset + num_multipliers * multiplier_bytes + points.bytes;
  }

  __device__ Slot slot(char* shared, int index) const {
    return {reinterpret_cast<SlotHeader*>(shared + num_slots * slot_bytes) + index,
            shared + index * slot_bytes};
  }
};

struct RingCursor {
  int index = 0;
  int parity = 0;

  __device__ void advance(int count, const Ring& ring) {
    index += count;
    if (index < ring.num_slots) return;
    index -= ring.num_slots;
    parity ^= 1;
  }
};

// A multiplier's strips.
class Turns {
 public:
  __device__ Turns(const Ring& ring, char* shared, int warp)
      : ring_(ring), shared_(shared), cursor_{warp}, slot_(ring.slot(shared, warp)) {}

  __device__ void start(int num_strips) {
    left_ = cursor_.index < ring_.num_multipliers ? num_strips - cursor_.index : 0;
  }

  // Waits for the next strip, if there is one.
  __device__ bool wait() {
    if (left_ <= 0) return false;
    slot_.header->filled.wait(cursor_.parity);
    return true;
  }

  __device__ const Slot& slot() const { return slot_; }

  __device__ void hand_over(float4 product) {
    __syncwarp();
    slot_.product() = product;
    slot_.header->multiplied.arrive_as_warp();
    cursor_.advance(ring_.num_multipliers, ring_);
    slot_ = ring_.slot(shared_, cursor_.index);
    left_ -= ring_.num_multipliers;
  }

 private:
  const Ring& ring_;
  char* shared_;
  RingCursor cursor_;
  Slot slot_;
  int left_ = 0;
};

// The finisher's way through the ring. A fragment has four pairs of tokens. With only one, the lanes of the
// others share out the strips.
template <bool kIsLoneRow>
class Adder {
 public:
  __device__ Adder(const Ring& ring, char* shared, int num_tokens, int all_strips)
      : ring_(ring),
        shared_(shared),
        has_one_pair_(kIsLoneRow || uniform(num_tokens <= 2) != 0),
        longest_run_(
            uniform(has_one_pair_ && all_strips <= kFewStrips ? ring.num_multipliers : ring.short_run)),
        own_strip_(kept(has_one_pair_ ? lane_index() % 4 : 0)),
        own_offset_(kept(own_strip_ * ring.slot_bytes + (lane_index() - own_strip_) * sizeof(float4))) {}

  // The sum of the next strips' products, whose slots it frees.
  __device__ float4 add_up(int num_strips) {
    float4 sums{};
#pragma unroll 1
    do {
      const int count = min(min(num_strips, longest_run_), ring_.num_slots - cursor_.index);
      SlotHeader& own = *ring_.slot(shared_, cursor_.index + min(lane_index(), count - 1)).header;
      const char* at = ring_.slot(shared_, cursor_.index).bytes + own_offset_;
      const int parity = cursor_.parity;
      cursor_.advance(count, ring_);
      num_strips -= count;
      own.multiplied.wait_for_all_lanes(parity);
      if (has_one_pair_) {
        add<kMultipliers / 4>(sums, at, 4 * ring_.slot_bytes, ceil_div(count - own_strip_, 4));
      } else if (count == kShortRun) {
        add<kShortRun>(sums, at, ring_.slot_bytes, kShortRun);
      } else {
#pragma unroll 1
        for (int left = count; left > 0; left -= 4) add<4>(sums, at, ring_.slot_bytes, left);
      }
      __syncwarp();
      if (lane_index() < count) own.emptied.arrive();
    } while (num_strips > 0);
    if (!has_one_pair_) return sums;
    if (kIsLoneRow) return {lane_sum<4>(sums.x), 0, lane_sum<4>(sums.z), 0};
    return {lane_sum<4>(sums.x), lane_sum<4>(sums.y), lane_sum<4>(sums.z), lane_sum<4>(sums.w)};
  }

 private:
  // Long runs end a product soonest, but memory idles while their slots wait. So they are only for one pair
  // and a block with few strips.
  static constexpr int kFewStrips = 64;
  static constexpr int kShortRun = Ring::kShortRun;

  template <int kMost>
  __device__ static void add(float4& sums, const char*& at, int step, int count) {
#pragma unroll
    for (int i = 0; i < kMost; ++i, at += step) {
      if (i < count) sums = sums + load_as<float4>(at);
    }
  }

  const Ring& ring_;
  char* shared_;
  bool has_one_pair_;
  int longest_run_;  // of slots that it takes at once; more could wait for a fetcher that waits for them
  int own_strip_;
  int own_offset_;
  RingCursor cursor_;
};

}  // namespace qwick::cuda::few_rows
