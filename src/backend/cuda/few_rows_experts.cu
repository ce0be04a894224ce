// Each expert that any row chose is streamed once, and meets all the rows.

#include "backend/cuda/choose_experts.cuh"
#include "backend/cuda/few_rows_packed.cuh"

namespace qwick::cuda {
namespace few_rows {
namespace {

// Division by a number that is fixed at launch. Exact while value * divisor is below 2^32.
class Divisor {
 public:
  explicit Divisor(int divisor) : divisor_(divisor), inverse_(0xffffffffU / divisor + 1) {}

  __device__ int quotient(int value) const { return divisor_ == 1 ? value : __umulhi(value, inverse_); }
  __device__ int remainder(int value) const { return value - quotient(value) * divisor_; }

 private:
  int divisor_;
  uint32_t inverse_;
};

// One copy of the code serves all warps.
__device__ __noinline__ Choice choose(const float* scores, int num_experts, int num_chosen) {
  return choose_experts(scores, {.num_experts = num_experts, .num_chosen = num_chosen});
}

struct Routed {
  static constexpr int kMostUsed = kFewRows * kMaxChosenExperts + 1;
  static constexpr uint8_t kNotChosen = 0xff;

  // Used experts come after the shared one: in their own order, or for a single row the best first.
  struct alignas(16) Routes {
    Bf16 zeros[packed::kColumns];
    Choice choices[kFewRows][kMaxChosenExperts + 1];
    alignas(8) uint8_t choice_of[kMostUsed][kFewRows];  // which of a row's choices a used expert is
    uint16_t experts[kMostUsed];
    alignas(16) uint32_t is_used[kMaxExperts / 32];  // a bit for each
    int num_used;
  };

  int num_tokens;
  int most_tiles;
  FeedForwardShape shape;
  Rows<float> scores;

  __device__ void clear(Routes& routes) const {
    const int thread = threadIdx.x;
    if (thread < packed::kColumns) routes.zeros[thread] = 0;
    if (thread < kMaxExperts / 32) routes.is_used[thread] = 0;
    if (thread < kMostUsed) store_as(routes.choice_of[thread], ~uint64_t{0});
  }

  // Every block repeats this, which is quicker than a stage of its own. A warp takes a row.
  __device__ void route(Routes& routes) const {
    const int row = warp_index();
    const int lane = lane_index();
    if (row >= num_tokens) return;
    const Choice choice = as_held(choose(scores[row], shape.num_experts, shape.num_chosen), shape);
    const bool is_routed = lane < shape.num_chosen && choice.expert != kNotHeld;
    int used = lane + 1;
    int num_used = shape.num_chosen + 1;
    if (num_tokens > 1 || !shape.holds_all()) {
      if (is_routed) atomicOr(routes.is_used + choice.expert / 32, 1U << choice.expert % 32);
      asm volatile("bar.sync 1, %0;" ::"r"(num_tokens * kWarpSize) : "memory");
      const uint32_t word = routes.is_used[lane % (kMaxExperts / 32)];
      int through = lane < kMaxExperts / 32 ? __popc(word) : 0;
#pragma unroll
      for (int step = 1; step < kMaxExperts / 32; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, through, step);
        if (lane >= step) through += earlier;
      }
      num_used = 1 + __shfl_sync(kAllLanes, through, kMaxExperts / 32 - 1);
      used = 1 + __shfl_sync(kAllLanes, through, choice.expert / 32) -
             __popc(__shfl_sync(kAllLanes, word, choice.expert / 32) >> choice.expert % 32);
    }
    if (lane > shape.num_chosen || choice.expert == kNotHeld) return;
    routes.choices[row][lane] = choice;
    routes.experts[is_routed ? used : 0] = is_routed ? choice.expert : 0;
    routes.choice_of[is_routed ? used : 0][row] = lane;
    routes.num_used = num_used;
  }
};

// hidden[row, choice] = weight * SiLU(gate x) . up x. A tile is eight columns of one used expert.
struct ExpertsUp : Routed {
  static constexpr Routing kRouting = Routing::kAfterWait;
  static constexpr bool kIsGated = true;

  NormedInput input;
  Divisor tiles_per_expert;
  Weights sides[4];  // the shared gate and up projection, then the routed ones
  Rows<Bf16> hidden;
  int share_bytes[4] = {};  // of an expert, that each block prefetches

  __device__ const Weights& weights(int tile, int side) const {
    return sides[8 * tile < shape.width ? side : 2 + side];
  }

  // Memory would idle until the routes are known. So one warp for each side has L2 fetch the shared expert,
  // and then the first row's best ones, which are quickly found.
  __device__ void prefetch_while_routing(int side) const {
    const auto prefetch_share = [&](int index, int expert) {
      const Weights& weights = sides[index];
      const int bytes = shape.width * weights.row_bytes;
      const int share = share_bytes[index];
      const int first = blockIdx.x * share;
      if (first < bytes)
        prefetch_to_l2(weights.at(expert * shape.width, 0) + first, min(share, bytes - first));
    };
    if (lane_index() == 0) prefetch_share(side, 0);
    wait_for_predecessor();
    const int num_best = min(shape.num_chosen, 3);
    const int expert = choose(scores[0], shape.num_experts, num_best).expert;
    if (lane_index() < num_best && shape.holds(expert)) prefetch_share(2 + side, expert - shape.held.first);
    __syncwarp();
  }

  __device__ int num_tiles(const Routes& routes) const { return routes.num_used * shape.width / 8; }
  __device__ int num_strips(int tile, int side, const Routes&) const {
    return weights(tile, side).num_strips();
  }

  __device__ StripPlace place(int tile, int side, int index, const Routes& routes) const {
    const int row =
        routes.experts[tiles_per_expert.quotient(tile)] * shape.width + 8 * tiles_per_expert.remainder(tile);
    return {weights(tile, side), row, index};
  }

  __device__ const Bf16* find_input(const Bf16* row, int, int offset, const Routes&) const {
    return row + offset;
  }

  __device__ auto finisher(int tile, int token, int tile_row, const Routes& routes) const {
    const int choice = routes.choice_of[tiles_per_expert.quotient(tile)][token];
    const float weight = routes.choices[token][min(choice, kMaxChosenExperts)].weight;
    Bf16* at = hidden[token] + choice * shape.width + 8 * tiles_per_expert.remainder(tile) + tile_row;
    return [=](float gated, float value) {
      if (choice != kNotChosen) *at = to_bf16(silu(gated) * value * weight);
    };
  }
};

// A tile is 16 columns of the residual. Its strips run through all used experts, whose number goes in the
// upper bits of the input offset.
struct ExpertsDown : Routed {
  static constexpr Routing kRouting = Routing::kBeforeWait;
  static constexpr bool kIsGated = false;
  static constexpr int kColumnBits = 20;

  PlainInput input;
  Divisor strips_per_expert;
  Weights down[2];  // shared, routed
  Rows<float> residual;

  __device__ int num_tiles(const Routes&) const { return most_tiles; }
  __device__ int num_strips(int, int, const Routes& routes) const {
    return down[0].num_strips() + (routes.num_used - 1) * down[1].num_strips();
  }

  __device__ StripPlace place(int tile, int, int index, const Routes& routes) const {
    const int routed_index = index - down[0].num_strips();
    const int used = routed_index < 0 ? 0 : 1 + strips_per_expert.quotient(routed_index);
    const int row = (routes.experts[used] * most_tiles + tile) * kTileRows;
    return {down[used > 0], row, used > 0 ? strips_per_expert.remainder(routed_index) : index,
            used << kColumnBits};
  }

  __device__ const Bf16* find_input(const Bf16* row, int token, int offset, const Routes& routes) const {
    const int choice = routes.choice_of[offset >> kColumnBits][token];
    return choice == kNotChosen ? routes.zeros
                                : row + choice * shape.width + (offset & ((1 << kColumnBits) - 1));
  }

  __device__ auto finisher(int tile, int token, int tile_row, const Routes&) const {
    return [at = residual[token] + tile * kTileRows + tile_row](float upper, float lower) {
      add_to(at, upper);
      add_to(at + 8, lower);
    };
  }
};

bool has_packed_down(const FeedForwardSegments& routed, const FeedForwardSegments& shared) {
  return is_packed(routed.down.weights.format) || is_packed(shared.down.weights.format);
}

}  // namespace
}  // namespace few_rows

bool can_mix_few_rows(const Gpu& gpu, int num_rows, const FeedForwardShape& shape,
                      const FeedForwardSegments& routed, const FeedForwardSegments& shared) {
  using namespace few_rows;
  const PackedRing ring(std::array{routed.down.weights, shared.down.weights});
  const int input_bytes = staged_bytes(num_rows, (shape.num_chosen + 1) * shape.width);
  return !has_packed_down(routed, shared) ||
         ring.shared_bytes(1, num_rows, input_bytes) <= gpu.block_shared_bytes;
}

void mix_experts_for_few_rows(const Gpu& gpu, const NormedRows& in, const FeedForwardShape& shape,
                              Rows<float> scores, const FeedForwardSegments& routed,
                              const FeedForwardSegments& shared, Bf16* hidden, const KeptInput* kept) {
  using namespace few_rows;
  const int num_rows = in.num_rows;
  const Rows<Bf16> hidden_rows{hidden, (shape.num_chosen + 1) * shape.width};
  ExpertsUp up{{num_rows, (num_rows * shape.num_chosen + 1) * shape.width / 8, shape, scores},
               {.rows = in, .kept = kept},
               Divisor(shape.width / 8),
               {shared.gate.weights, shared.up.weights, routed.gate.weights, routed.up.weights},
               hidden_rows};
  const int least_blocks = std::min(up.most_tiles / 2, gpu.num_sms);
  for (size_t i = 0; i < std::size(up.sides); ++i)
    up.share_bytes[i] = round_up(ceil_div(shape.width * up.sides[i].row_bytes, least_blocks), kStripBytes);
  routed.needs_decoding() || shared.needs_decoding() ? run_packed(gpu, up, PackedRing(up.sides))
                                                     : run(gpu, up);
  ExpertsDown down{{num_rows, in.width / kTileRows, shape, scores},
                   {hidden_rows, num_rows, hidden_rows.stride},
                   Divisor(routed.down.weights.num_strips()),
                   {shared.down.weights, routed.down.weights},
                   in.residual};
  if (!has_packed_down(routed, shared)) return run(gpu, down);
  down.input.is_staged = true;
  run_packed(gpu, down, PackedRing(down.down));
}

}  // namespace qwick::cuda
