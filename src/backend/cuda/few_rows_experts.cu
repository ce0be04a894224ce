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

struct Routed {
  static constexpr int kMostUsed = kFewRows * kMaxChosenExperts + 1;
  static constexpr uint8_t kNotChosen = 0xff;
  static_assert(kFewRows * (kMaxChosenExperts + 1) == kFetcherThreads);

  // Used experts are numbered in the order in which the rows chose them, after the shared one.
  struct alignas(16) Routes {
    Bf16 zeros[packed::kColumns];
    Choice choices[kFewRows][kMaxChosenExperts + 1];
    alignas(8) uint8_t choice_of[kMostUsed][kFewRows];  // which of a row's choices a used expert is
    uint16_t experts[kMostUsed];
    int new_experts[kFetchers];  // that each warp's rows bring
    int num_used;
  };

  int num_tokens;
  int most_tiles;
  FeedForwardShape shape;
  Rows<float> scores;

  // Every block repeats this, which is quicker than a stage of its own.
  __device__ void route(Routes& routes, int thread) const {
    const int warp = thread / kWarpSize;
    const int lane = lane_index();
    store_as(routes.zeros + 2 * thread, 0U);
    for (int row = warp; row < num_tokens; row += kFetchers) {
      const Choice choice = choose_experts(scores[row], shape);
      if (lane <= kMaxChosenExperts) routes.choices[row][lane] = choice;
      if (num_tokens == 1 && lane <= shape.num_chosen) {
        const int used = lane == shape.num_chosen ? 0 : lane + 1;
        routes.experts[used] = lane == shape.num_chosen ? 0 : choice.expert;
        routes.choice_of[used][0] = lane;
        routes.num_used = shape.num_chosen + 1;
      }
    }
    if (num_tokens > 1) merge_choices(routes, thread);
  }

 private:
  // A thread for each choice. The first to name an expert notes which other rows do.
  __device__ void merge_choices(Routes& routes, int thread) const {
    const int row = thread / (kMaxChosenExperts + 1);
    const int choice = thread % (kMaxChosenExperts + 1);
    sync_some<1, kFetcherThreads>();
    const int expert = routes.choices[row][choice].expert;
    bool is_first = row < num_tokens && choice < shape.num_chosen;
    uint64_t choice_of = 0;
    for (int other = 0; other < num_tokens; ++other) {
      uint64_t found = kNotChosen;
#pragma unroll
      for (int i = 0; i < kMaxChosenExperts; ++i)
        found = routes.choices[other][i].expert == expert ? i : found;
      is_first &= other >= row || found == kNotChosen;
      choice_of |= found << 8 * other;
    }
    const unsigned firsts = __ballot_sync(kAllLanes, is_first);
    routes.new_experts[thread / kWarpSize] = __popc(firsts);
    sync_some<1, kFetcherThreads>();
    int used = 1 + __popc(firsts & ((1U << lane_index()) - 1));
    for (int warp = 0; warp < thread / kWarpSize; ++warp) used += routes.new_experts[warp];
    if (is_first) {
      routes.experts[used] = expert;
      store_as(routes.choice_of[used], choice_of);
    }
    if (thread == kFetcherThreads - 1) {
      routes.num_used = used;
      routes.experts[0] = 0;
      store_as<uint64_t>(routes.choice_of[0], shape.num_chosen * 0x0101010101010101ULL);
    }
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

  __device__ const Weights& weights(int tile, int side) const {
    return sides[8 * tile < shape.width ? side : 2 + side];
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
                              const FeedForwardSegments& shared, Bf16* hidden) {
  using namespace few_rows;
  const int num_rows = in.num_rows;
  const Rows<Bf16> hidden_rows{hidden, (shape.num_chosen + 1) * shape.width};
  const ExpertsUp up{{num_rows, (num_rows * shape.num_chosen + 1) * shape.width / 8, shape, scores},
                     {in},
                     Divisor(shape.width / 8),
                     {shared.gate.weights, shared.up.weights, routed.gate.weights, routed.up.weights},
                     hidden_rows};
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
