#include "backend/cuda/few_rows_kernel.cuh"

namespace qwick::cuda {
namespace few_rows {
namespace {

// Up to two segments of a matrix, such as FP8 rows and the few BF16 ones below them.
template <typename Input>
struct Projection {
  static constexpr Routing kRouting = Routing::kNone;

  Input input;
  int num_tokens;
  int num_tiles;
  int second_segment_tile;
  Weights segments[2];
  int first_columns[2];
  Destination out;

  __device__ int segment_of(int tile) const { return tile >= second_segment_tile; }
  __device__ int first_row(int tile) const {
    return (tile - segment_of(tile) * second_segment_tile) * kTileRows;
  }
  __device__ int num_strips(int tile) const { return segments[segment_of(tile)].num_strips(); }

  __device__ Strip strip(int tile, int index, const Context&) const {
    const Weights& weights = segments[segment_of(tile)];
    const int row = first_row(tile);
    Strip strip = make_strip(weights, row, weights, row + 8, index, 0);
    strip.num_rows = weights.rows - row;
    return strip;
  }

  __device__ void finish(int tile, int token, int tile_row, float2 sums, const Context& context) const {
    const float factor = input.factor(token, context);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row(tile) + tile_row + 8 * half;
      if (row >= segments[segment_of(tile)].rows) continue;
      const int column = first_columns[segment_of(tile)] + row;
      const float value =
          (half == 0 ? sums.x : sums.y) * factor + (out.bias != nullptr ? out.bias[column] : 0);
      const int at = token * out.stride + column;
      switch (out.kind) {
        case Destination::kStoreBf16: static_cast<Bf16*>(out.values)[at] = to_bf16(value); break;
        case Destination::kStoreF32: static_cast<float*>(out.values)[at] = value; break;
        // Nothing else adds to this value; the atomic only saves waiting for it.
        case Destination::kAddF32: atomicAdd(static_cast<float*>(out.values) + at, value); break;
      }
    }
  }
};

// A tile is eight rows of the gate and the same eight of the up projection.
struct GatedProjection {
  static constexpr Routing kRouting = Routing::kNone;

  NormedInput input;
  int num_tokens;
  int num_tiles;
  Weights gate;
  Weights up;
  Rows<Bf16> hidden;

  __device__ int num_strips(int) const { return gate.num_strips(); }

  __device__ Strip strip(int tile, int index, const Context&) const {
    return make_strip(gate, 8 * tile, up, 8 * tile, index, 0);
  }

  __device__ void finish(int tile, int token, int tile_row, float2 sums, const Context& context) const {
    const float factor = input.factor(token, context);
    hidden[token][8 * tile + tile_row] = to_bf16(silu(sums.x * factor) * sums.y * factor);
  }
};

template <typename Input>
void project(const Gpu& gpu, const Input& input, int num_rows, std::span<const Segment> segments,
             const Destination& out) {
  for (size_t first = 0; first < segments.size(); first += 2) {
    Projection<Input> product{.input = input, .num_tokens = num_rows, .out = out};
    for (size_t i = 0; i < 2 && first + i < segments.size(); ++i) {
      product.segments[i] = segments[first + i].weights;
      product.first_columns[i] = segments[first + i].first_row;
    }
    product.second_segment_tile = ceil_div(product.segments[0].rows, kTileRows);
    product.num_tiles = product.second_segment_tile + ceil_div(product.segments[1].rows, kTileRows);
    run(gpu, product);
  }
}

}  // namespace
}  // namespace few_rows

bool are_few_rows(const Gpu& gpu, int num_rows, int width) {
  using namespace few_rows;
  const int input_bytes = std::max(staged_bytes(num_rows, width), PlainInput::kMostStagedBytes);
  return num_rows <= kFewRows && shared_bytes(kLeastDepth, num_rows, input_bytes) <= gpu.block_shared_bytes;
}

void project_few_rows(const Gpu& gpu, const NormedRows& in, const CudaMatrix& weights,
                      const Destination& out) {
  few_rows::project(gpu, few_rows::NormedInput{in}, in.num_rows, weights.segments, out);
}

void project_few_rows(const Gpu& gpu, Rows<Bf16> in, int num_rows, const CudaMatrix& weights,
                      const Destination& out) {
  const few_rows::PlainInput input{in, num_rows, weights.segments.front().weights.columns()};
  few_rows::project(gpu, input, num_rows, weights.segments, out);
}

void feed_few_rows_forward(const Gpu& gpu, const NormedRows& in, const FeedForwardSegments& weights,
                           Bf16* hidden) {
  using namespace few_rows;
  const int width = weights.gate.weights.rows;
  const Rows<Bf16> rows{hidden, width};
  run(gpu, GatedProjection{{in}, in.num_rows, width / 8, weights.gate.weights, weights.up.weights, rows});
  project(gpu, PlainInput{rows, in.num_rows, width}, in.num_rows, {&weights.down, 1},
          {Destination::kAddF32, in.residual.values, in.residual.stride});
}

}  // namespace qwick::cuda
