#pragma once

// The kernel behind every few-row product. A block's strips, tile after tile, pass through a ring of slots,
// and its warps form a pipeline in which none waits for another's latency:
//   - fetchers keep the ring full, from before the input exists, so memory stays busy between stages;
//   - multipliers stage the input, then take the strips in turn, and leave each one's product in its slot;
//   - the finisher adds up a tile's products, frees their slots and writes the result.
//
// A lone warp runs an instruction in about five cycles, so 400 of them after the wait add a microsecond to
// the step. Hence the many multipliers, and the fetchers tell them all that they need to know.
//
// Strips has what depends on the weights' formats:
//   - kIsPacked: whether a lane has rows 2 g and 2 g + 1 rather than g and g + 8. A block then takes two
//     gated tiles at once: first their gate, and then their up projection;
//   - request: kStripLanes lanes ask for a strip, and make the arrivals that its `filled` barrier counts;
//   - a constructor and multiply, for a multiplier.

#include "backend/cuda/few_rows_ring.cuh"

namespace qwick::cuda::few_rows {

// A lone row, staged, gets a kernel of its own, which has fewer instructions to fetch and to run.
template <typename Strips, bool kIsLoneRow>
class Block {
 public:
  __device__ Block(const Product& product, const Ring& ring, char* shared)
      : product_(product),
        ring_(ring),
        shared_(shared),
        context_(*reinterpret_cast<Context*>(shared + ring.context_offset)),
        input_(product, context_) {
    // A warp sets up one barrier at a time, however many of its lanes ask.
#pragma unroll 1
    for (int index = warp_index(); index < ring.num_slots; index += kThreads / kWarpSize) {
      SlotHeader& header = *ring.slot(shared, index).header;
      if (lane_index() == 0) {
        header.filled.init(kStripLanes + 1);
        header.multiplied.init(1);
        header.emptied.init(1);
      }
    }
    __syncthreads();
  }

  __device__ void fetch() {
    const int thread = threadIdx.x - kMultiplierThreads;
    const int piece = thread % kStripLanes;
    const Routes& routes = context_.routes;
    if (product_.routes_after_wait()) wait_for_predecessor();  // to sleep rather than spin
    const int num_tiles = input_.wait_for_tiles();
    RingCursor cursor{thread / kStripLanes};
    int index = cursor.index;
    int turn = -1;  // counts the sides of the block's tiles
    unsigned lanes = kAllLanes;
    int tile = 0;
    int num_strips = 0;
    // On the first lap earlier kernels are still at work, and a burst of requests would delay theirs.
    bool is_early = !product_.routes_after_wait();
#pragma unroll 1
    for (;; index += kPassStrips, cursor.advance(kPassStrips, ring_)) {
#pragma unroll 1
      while (index >= num_strips && tile < num_tiles) {
        index -= num_strips;
        tile = tile_of(++turn >> side_bits());
        num_strips = product_.num_strips(tile, turn & side_bits(), routes);
      }
      const bool has_strip = tile < num_tiles;
      lanes = __ballot_sync(lanes, has_strip);
      if (!has_strip) break;
      const StripPlace place = product_.place(tile, turn & side_bits(), index, routes);
      const Weights& weights = place.weights;
      const int first_column =
          place.index *
          (Strips::kIsPacked && is_packed(weights.format) ? packed::kColumns : weights.strip_columns());
      const int input_offset = product_.input_offset(piece, place.used, first_column, routes);
      const Slot slot = ring_.slot(shared_, cursor.index);
      if (cursor.parity == 1) wait_for_predecessor();  // to sleep rather than spin
      is_early &= cursor.parity == 0;
      if (is_early) wait_for_copies<0>();
      slot.header->emptied.wait(cursor.parity ^ 1);
      slot.header->format = weights.format;
      slot.header->input_offsets[piece] = input_offset;
      Strips::request(place, product_.is_gated(), piece, lanes, slot);
      commit_copies();
    }
    wait_for_copies<0>();
  }

  __device__ void multiply() {
    const int warp = warp_index();
    Strips strips(ring_, shared_ + ring_.own_offset, warp);
    input_.wait_and_stage();
    const Bf16* rows =
        Strips::kIsPacked || input_.is_staged() ? input_.staged() : product_.input.ready.values;
    Turns turns(ring_, shared_, warp);
    sync_with_finisher();
    turns.start(uniform(context_.num_strips));
    strips.multiply(turns, rows, context_.routes.zeros, input_.num_tokens());
    input_.keep_staged();
  }

  // A lane has the sums of a fragment: two rows for each of two tokens. All that can be is worked out before
  // a tile's sums are there.
  __device__ void finish() {
    if (product_.routes_after_wait()) wait_for_predecessor();  // to sleep rather than spin
    const int num_tiles = uniform(input_.wait_for_tiles());
    release_successor();  // gated experts only now: their successor reads the scores before it waits
    const int num_strips = context_.num_strips = count_strips(num_tiles);
    Adder<kIsLoneRow> adder(ring_, shared_, input_.num_tokens(), num_strips);
    product_.is_gated() ? finish_gated_tiles(num_tiles, adder) : finish_plain_tiles(num_tiles, adder);
  }

 private:
  static constexpr int kRowsApart = Strips::kIsPacked ? 1 : 8;  // the finisher's two

  __device__ static int own_row() { return Strips::kIsPacked ? lane_index() / 4 * 2 : lane_index() / 4; }
  __device__ static int own_token(int i) { return 2 * (lane_index() % 4) + i; }
  __device__ int tokens_from_own() const {
    return kIsLoneRow ? own_token(0) == 0 : kept(product_.num_tokens() - own_token(0));
  }

  __device__ float4 wait_for_factors() const {
    sync_with_finisher();
    const float2 factors = input_.factors(own_token(0), lane_index() / 4);
    return {factors.x, factors.y, factors.x, factors.y};
  }

  __device__ void finish_plain_tiles(int num_tiles, Adder<kIsLoneRow>& adder) {
    const Destination& out = product_.out;
    const int kind = uniform(out.kind);
    const int value_bytes = kind == Destination::kStoreBf16 ? sizeof(Bf16) : sizeof(float);
    const int step = uniform(gridDim.x * kTileRows);
    const int next_token_bytes = uniform(out.stride * value_bytes);
    const int num_tokens = tokens_from_own();
    float4 factors;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < num_tiles;) {
      const int segment = product_.segment_of(tile);
      const int num_strips = uniform(product_.num_strips(tile, 0, context_.routes));
      const int first_row = (tile - product_.first_tiles[segment]) * kTileRows;
      const int column = product_.first_columns[segment] + first_row + own_row();
      char* at = static_cast<char*>(out.values) + (own_token(0) * out.stride + column) * value_bytes;
      const float* bias = out.bias != nullptr ? out.bias + column : nullptr;
      asm volatile("" : "+l"(at), "+l"(bias));
      if (tile == blockIdx.x) factors = wait_for_factors();
#pragma unroll 1
      for (int left = uniform(product_.weights[segment].rows - first_row); left > 0;
           left -= step, tile += gridDim.x) {
        const bool has_upper = own_row() < left;
        const bool has_lower = own_row() + kRowsApart < left;
        float2 biases{};
        if (bias != nullptr) {
          biases = {has_upper ? bias[0] : 0, has_lower ? bias[kRowsApart] : 0};
          bias += step;
        }
        const float4 sums =
            adder.add_up(num_strips) * factors + float4{biases.x, biases.x, biases.y, biases.y};
        const auto write_all = [&](auto write) {
          write(num_tokens > 0 && has_upper, at, 0, sums.x);
          write(num_tokens > 0 && has_lower, at, kRowsApart, sums.z);
          write(num_tokens > 1 && has_upper, at + next_token_bytes, 0, sums.y);
          write(num_tokens > 1 && has_lower, at + next_token_bytes, kRowsApart, sums.w);
        };
        if (kind == Destination::kAddF32) {
          write_all([](bool is_wanted, char* row, int i, float value) {
            if (is_wanted) add_to(reinterpret_cast<float*>(row) + i, value);
          });
        } else if (kind == Destination::kStoreF32) {
          write_all([](bool is_wanted, char* row, int i, float value) {
            if (is_wanted) __stcg(reinterpret_cast<float*>(row) + i, value);
          });
        } else {
          write_all([](bool is_wanted, char* row, int i, float value) {
            if (is_wanted) __stcg(reinterpret_cast<Bf16*>(row) + i, to_bf16(value));
          });
        }
        at += step * value_bytes;
      }
    }
  }

  __device__ void finish_gated_tiles(int num_tiles, Adder<kIsLoneRow>& adder) {
    const Routes& routes = context_.routes;
    const int num_tokens = tokens_from_own();
    const bool is_routed = uniform(product_.is_routed()) != 0;
    Bf16* const rows = static_cast<Bf16*>(product_.out.values);
    const int own_offset = kept(own_token(0) * product_.out.stride + own_row());
    const float4 factors = wait_for_factors();
#pragma unroll 1
    for (int round = 0, tile = 0; (tile = tile_of(round)) < num_tiles; ++round) {
      const Weights* sides = product_.weights + (tile < product_.first_tiles[1] ? 0 : 2);
      int offsets[2];
      float weights[2] = {1, 1};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        offsets[i] = i < num_tokens ? own_offset + i * product_.out.stride + kTileRows / 2 * tile : -1;
      if (is_routed) {
        const int used = product_.per_expert.quotient(tile);
#pragma unroll
        for (int i = 0; i < (kIsLoneRow ? 1 : 2); ++i) {
          const int choice = routes.choice_of[used][own_token(i)];
          weights[i] = routes.weights[own_token(i)][choice % (kMaxChosenExperts + 1)];
          offsets[i] =
              choice == Routes::kNotChosen ? -1 : offsets[i] + (choice - used) * product_.shape.width;
        }
      }
      if constexpr (Strips::kIsPacked) {
        float4 hidden{weights[0], weights[1], weights[0], weights[1]};
#pragma unroll 1
        for (int side = 0; side < 2; ++side) {
          const float4 sums = adder.add_up(sides[side].num_strips()) * factors;
          hidden = hidden * (side == 0 ? silu(sums) : sums);
        }
        if (offsets[0] >= 0)
          __stcg(reinterpret_cast<uint32_t*>(rows + offsets[0]), pack_bf16(hidden.x, hidden.z));
        if (offsets[1] >= 0)
          __stcg(reinterpret_cast<uint32_t*>(rows + offsets[1]), pack_bf16(hidden.y, hidden.w));
      } else {
        const float4 sums = adder.add_up(sides->num_strips()) * factors;
        const Bf16 hidden[2] = {to_bf16(silu(sums.x) * sums.z * weights[0]),
                                to_bf16(silu(sums.y) * sums.w * weights[1])};
        if (offsets[0] >= 0) __stcg(rows + offsets[0], hidden[0]);
        if (offsets[1] >= 0) __stcg(rows + offsets[1], hidden[1]);
      }
    }
  }

  __device__ static void sync_with_finisher() { sync_some<2, kMultiplierThreads + kWarpSize>(); }

  // 1 if the sides of gated tiles are apart.
  __device__ int side_bits() const { return Strips::kIsPacked && product_.is_gated() ? 1 : 0; }

  // The first gated tiles are the shared expert's, which may be the widest. So later ones go to the blocks in
  // reverse, and theirs get the fewest.
  __device__ int tile_of(int round) const {
    const int own = side_bits() == 1 && round > 0 ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    return (round * gridDim.x + own) << side_bits();
  }

  __device__ int count_strips(int num_tiles) const {
    int own = 0;
#pragma unroll 1
    for (int turn = lane_index(), tile = 0; (tile = tile_of(turn >> side_bits())) < num_tiles;
         turn += kWarpSize)
      own += product_.num_strips(tile, turn & side_bits(), context_.routes);
    return __reduce_add_sync(kAllLanes, own);
  }

  const Product& product_;
  const Ring& ring_;
  char* shared_;
  Context& context_;
  InputStage<kIsLoneRow> input_;
};

template <typename Strips, bool kIsLoneRow>
__global__ void __launch_bounds__(kThreads, 2)
    few_rows_kernel(const __grid_constant__ Product product, const __grid_constant__ Ring ring) {
  extern __shared__ __align__(128) char shared[];
  if (!product.routes_after_wait()) release_successor();
  Block<Strips, kIsLoneRow> block(product, ring, shared);
  const int warp = warp_index();
  if (warp < kMultipliers) {
    block.multiply();
  } else if (warp < kMultipliers + kFetchers) {
    block.fetch();
  } else {
    block.finish();
  }
}

// A ring that would be too short in its share of an SM takes more. A long product gains more from having all
// its multipliers at work than from starting early.
template <typename Strips>
void run(const Gpu& gpu, const Product& product, Ring ring) {
  const int num_units = product.most_tiles / (Strips::kIsPacked && product.is_gated() ? 2 : 1);
  const bool is_exclusive = product.input.is_normed() && 2 * num_units > gpu.num_sms;
  const int half = shared_bytes_share(gpu, is_exclusive, product.num_tokens()) - product.input.bytes();
  const int whole = gpu.block_shared_bytes - product.input.bytes();
  constexpr size_t kLongBytes = 256 << 10;  // for each SM
  const Weights& first = product.weights[0];
  const bool is_long = static_cast<size_t>(first.rows) * first.row_bytes > kLongBytes * gpu.num_sms;
  const int good = std::max(ring.least_good_bytes(), is_long ? ring.bytes(2 * kMultipliers) : 0);
  ring.fit(good <= half ? half
                        : std::min(whole, std::max(good, ring.bytes((is_long ? 3 : 2) * kMultipliers))));
  const int bytes = ring.context_offset + sizeof(Context) + product.input.bytes();
  // A last round of a few tiles cannot keep memory busy, so with few rounds fewer blocks take equal shares.
  const dim3 grid(is_exclusive ? std::min(num_units, gpu.num_sms)
                               : ceil_div(num_units, ceil_div(num_units, gpu.num_sms)));
  const Launch shape{grid, kThreads, std::max(bytes, is_exclusive ? gpu.exclusive_shared_bytes() : 0)};
  product.num_tokens() == 1 && product.input.is_staged
      ? launch<few_rows_kernel<Strips, true>>(gpu, shape, product, ring)
      : launch<few_rows_kernel<Strips, false>>(gpu, shape, product, ring);
}

}  // namespace qwick::cuda::few_rows
