// A few rows seldom share an expert, so each (row, choice) pair streams its own; L2 serves the repeats.

#include "backend/cuda/few_rows_kernel.cuh"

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
  static constexpr int num_tokens = 1;

  FeedForwardShape shape;
  Rows<float> scores;
  int num_rows;
  int num_tiles;
};

// hidden[row, choice] = weight * SiLU(gate x) . up x. Tiles go by choice, then row, then eight columns.
struct ExpertsUp : Routed {
  static constexpr Routing kRouting = Routing::kAfterWait;

  NormedInput input;
  Divisor tiles_per_pair;
  Divisor rows;
  Weights gate[2];  // routed, shared
  Weights up[2];
  Rows<Bf16> hidden;

  __device__ int choice_of(int tile) const { return rows.quotient(tiles_per_pair.quotient(tile)); }
  __device__ int row_of(int tile) const { return rows.remainder(tiles_per_pair.quotient(tile)); }
  __device__ int is_shared(int tile) const { return choice_of(tile) == shape.num_chosen; }
  __device__ int num_strips(int tile) const { return gate[is_shared(tile)].num_strips(); }

  __device__ Strip strip(int tile, int index, const Context& context) const {
    const int shared = is_shared(tile);
    const int expert = shared ? 0 : context.choices[row_of(tile)][choice_of(tile)].expert;
    const int row = expert * shape.width + 8 * tiles_per_pair.remainder(tile);
    return make_strip(gate[shared], row, up[shared], row, index, row_of(tile) * input.stride());
  }

  __device__ void finish(int tile, int, int tile_row, float2 sums, const Context& context) const {
    const int row = row_of(tile);
    const float factor = input.factor(row, context);
    hidden[row][choice_of(tile) * shape.width + 8 * tiles_per_pair.remainder(tile) + tile_row] =
        to_bf16(silu(sums.x * factor) * sums.y * factor * context.choices[row][choice_of(tile)].weight);
  }
};

// A tile is 16 columns of one residual row. Its strips run through all of the row's experts.
struct ExpertsDown : Routed {
  static constexpr Routing kRouting = Routing::kBeforeWait;

  PlainInput input;
  Divisor rows;
  Divisor strips_per_expert;
  int routed_strips;
  int hidden_size;
  Weights down[2];  // routed, shared
  Rows<float> residual;

  __device__ int num_strips(int) const { return routed_strips + down[1].num_strips(); }

  __device__ Strip strip(int tile, int index, const Context& context) const {
    const int shared = index >= routed_strips;
    const int choice = shared ? shape.num_chosen : strips_per_expert.quotient(index);
    const int expert = shared ? 0 : context.choices[rows.remainder(tile)][choice].expert;
    const int row = expert * hidden_size + rows.quotient(tile) * kTileRows;
    return make_strip(down[shared], row, down[shared], row + 8,
                      shared ? index - routed_strips : strips_per_expert.remainder(index),
                      rows.remainder(tile) * input.stride() + choice * shape.width);
  }

  __device__ void finish(int tile, int, int tile_row, float2 sums, const Context&) const {
    float* out = residual[rows.remainder(tile)] + rows.quotient(tile) * kTileRows + tile_row;
    atomicAdd(out, sums.x);
    atomicAdd(out + 8, sums.y);
  }
};

}  // namespace
}  // namespace few_rows

void mix_experts_for_few_rows(const Gpu& gpu, const NormedRows& in, const FeedForwardShape& shape,
                              Rows<float> scores, const FeedForwardSegments& routed,
                              const FeedForwardSegments& shared, Bf16* hidden) {
  using namespace few_rows;
  const int num_rows = in.num_rows;
  const Rows<Bf16> hidden_rows{hidden, (shape.num_chosen + 1) * shape.width};
  run(gpu, ExpertsUp{{shape, scores, num_rows, num_rows * hidden_rows.stride / 8},
                     {in},
                     Divisor(shape.width / 8),
                     Divisor(num_rows),
                     {routed.gate.weights, shared.gate.weights},
                     {routed.up.weights, shared.up.weights},
                     hidden_rows});
  const int strips_per_expert = routed.down.weights.num_strips();
  run(gpu, ExpertsDown{{shape, scores, num_rows, num_rows * in.width / kTileRows},
                       {hidden_rows, num_rows, hidden_rows.stride},
                       Divisor(num_rows),
                       Divisor(strips_per_expert),
                       shape.num_chosen * strips_per_expert,
                       in.width,
                       {routed.down.weights, shared.down.weights},
                       in.residual});
}

}  // namespace qwick::cuda
