#include "backend/cuda/few_rows_kernel.cuh"

namespace qwick::cuda {
namespace few_rows {
namespace {

// Up to two segments of a matrix, such as FP8 rows and the few BF16 ones below them.
template <typename Input>
struct Projection : Unrouted {
  Input input;
  int second_segment_tile;
  Weights segments[2];
  int first_columns[2];
  Destination out;

  __device__ int segment_of(int tile) const { return tile >= second_segment_tile; }
  __device__ int first_row(int tile) const {
    return (tile - segment_of(tile) * second_segment_tile) * kTileRows;
  }
  __device__ int num_strips(int tile, const Routes&) const { return segments[segment_of(tile)].num_strips(); }

  __device__ Strip strip(int tile, int index, const Routes&) const {
    const Weights& weights = segments[segment_of(tile)];
    const int row = first_row(tile);
    Strip strip = make_strip(weights, row, weights, row + 8, index, 0);
    strip.num_rows = weights.rows - row;
    return strip;
  }

  __device__ auto finisher(int tile, int token, int tile_row, const Routes&) const {
    const int row = first_row(tile) + tile_row;
    const int rows_left = segments[segment_of(tile)].rows - row;
    const int column = first_columns[segment_of(tile)] + row;
    const auto bias = [&](int offset) {
      return out.bias != nullptr && offset < rows_left ? out.bias[column + offset] : 0;
    };
    const bool is_narrow = out.kind == Destination::kStoreBf16;
    char* at = static_cast<char*>(out.values) + (token * out.stride + column) * (is_narrow ? 2 : 4);
    return [=, kind = out.kind, upper_bias = bias(0), lower_bias = bias(8)](float upper, float lower) {
      const auto write_both = [&](auto write) {
        if (rows_left > 0) write(0, upper + upper_bias);
        if (rows_left > 8) write(8, lower + lower_bias);
      };
      if (is_narrow) return write_both([&](int i, float value) { store_as(at + 2 * i, to_bf16(value)); });
      if (kind == Destination::kStoreF32)
        return write_both([&](int i, float value) { store_as(at + 4 * i, value); });
      write_both([&](int i, float value) { add_to(reinterpret_cast<float*>(at) + i, value); });
    };
  }
};

// A tile is eight rows of the gate and the same eight of the up projection.
struct GatedProjection : Unrouted {
  NormedInput input;
  Weights gate;
  Weights up;
  Rows<Bf16> hidden;

  __device__ int num_strips(int, const Routes&) const { return gate.num_strips(); }

  __device__ Strip strip(int tile, int index, const Routes&) const {
    return make_strip(gate, 8 * tile, up, 8 * tile, index, 0);
  }

  __device__ auto finisher(int tile, int token, int tile_row, const Routes&) const {
    return [at = hidden[token] + 8 * tile + tile_row](float gated, float value) {
      *at = to_bf16(silu(gated) * value);
    };
  }
};

template <typename Input>
void project(const Gpu& gpu, const Input& input, int num_rows, std::span<const Segment> segments,
             const Destination& out) {
  for (size_t first = 0; first < segments.size(); first += 2) {
    Projection<Input> product{{num_rows}, input};
    product.out = out;
    for (size_t i = 0; i < 2 && first + i < segments.size(); ++i) {
      product.segments[i] = segments[first + i].weights;
      product.first_columns[i] = segments[first + i].first_row;
    }
    product.second_segment_tile = ceil_div(product.segments[0].rows, kTileRows);
    product.most_tiles = product.second_segment_tile + ceil_div(product.segments[1].rows, kTileRows);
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
  run(gpu, GatedProjection{{in.num_rows, width / 8}, {in}, weights.gate.weights, weights.up.weights, rows});
  project(gpu, PlainInput{rows, in.num_rows, width}, in.num_rows, {&weights.down, 1},
          {Destination::kAddF32, in.residual.values, in.residual.stride});
}

}  // namespace qwick::cuda
