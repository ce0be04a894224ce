#include "backend/cuda/few_rows_packed.cuh"

namespace qwick::cuda {
namespace few_rows {
namespace {

// Several segments of a matrix, such as FP8 rows and the few BF16 ones below them.
template <typename Input, int kSegments>
struct Projection : Unrouted {
  static constexpr bool kIsGated = false;

  Input input;
  int first_tiles[kSegments];
  Weights segments[kSegments];
  int first_columns[kSegments];
  Destination out;

  Projection(const Input& input, int num_rows, std::span<const Segment> some, const Destination& out)
      : Unrouted{num_rows, 0}, input(input), out(out) {
    for (size_t i = 0; i < kSegments; ++i) {
      segments[i] = i < some.size() ? some[i].weights : Weights{};
      first_columns[i] = i < some.size() ? some[i].first_row : 0;
      first_tiles[i] = most_tiles;
      most_tiles += ceil_div(segments[i].rows, kTileRows);
    }
  }

  __device__ int segment_of(int tile) const {
    int segment = 0;
#pragma unroll
    for (int i = 1; i < kSegments; ++i) segment += tile >= first_tiles[i];
    return segment;
  }
  __device__ int first_row(int tile) const { return (tile - first_tiles[segment_of(tile)]) * kTileRows; }
  __device__ int num_strips(int tile, int, const Routes&) const {
    return segments[segment_of(tile)].num_strips();
  }

  __device__ StripPlace place(int tile, int, int index, const Routes&) const {
    return {segments[segment_of(tile)], first_row(tile), index};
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

struct GatedProjection : Unrouted {
  static constexpr bool kIsGated = true;

  NormedInput input;
  Weights sides[2];
  Rows<Bf16> hidden;

  __device__ int num_strips(int, int side, const Routes&) const { return sides[side].num_strips(); }

  __device__ StripPlace place(int tile, int side, int index, const Routes&) const {
    return {sides[side], 8 * tile, index};
  }

  __device__ auto finisher(int tile, int token, int tile_row, const Routes&) const {
    return [at = hidden[token] + 8 * tile + tile_row](float gated, float value) {
      *at = to_bf16(silu(gated) * value);
    };
  }
};

constexpr size_t kRowMajorSegments = 2;  // of one launch
constexpr size_t kPackedSegments = 4;

bool any_is_packed(std::span<const Segment> segments) {
  return std::ranges::any_of(segments,
                             [](const Segment& segment) { return is_packed(segment.weights.format); });
}

void project_row_major(const Gpu& gpu, const AnyInput& input, int num_rows, std::span<const Segment> segments,
                       const Destination& out) {
  for (size_t first = 0; first < segments.size(); first += kRowMajorSegments) {
    run(gpu, Projection<AnyInput, kRowMajorSegments>(input, num_rows, segments.subspan(first), out));
  }
}

void project(const Gpu& gpu, const NormedInput& input, std::span<const Segment> segments,
             const Destination& out) {
  const int num_rows = input.rows.num_rows;
  if (!any_is_packed(segments)) return project_row_major(gpu, input, num_rows, segments, out);
  for (size_t first = 0; first < segments.size(); first += kPackedSegments) {
    const Projection<NormedInput, kPackedSegments> product(input, num_rows, segments.subspan(first), out);
    run_packed(gpu, product, PackedRing(product.segments));
  }
}

// Packed weights need their input staged, so a wide one is taken in slices, which add to `out` in turn.
void project_add(const Gpu& gpu, Rows<Bf16> in, int num_rows, std::span<const Segment> segments,
                 Rows<float> out) {
  const Destination sum{Destination::kAddF32, out.values, out.stride};
  const int width = segments.front().weights.columns();
  if (!any_is_packed(segments)) {
    PlainInput input{in, num_rows, width};
    input.is_staged |=
        shared_bytes(kLeastDepth, num_rows, staged_bytes(num_rows, width)) <= gpu.companion_shared_bytes();
    return project_row_major(gpu, input, num_rows, segments, sum);
  }
  for (Segment segment : segments) {
    const Weights whole = segment.weights;
    const PackedRing ring({&whole, 1});
    const int num_slices = ceil_div(width, ring.most_input_columns(gpu, num_rows));
    const int slice_width = round_up(ceil_div(width, num_slices), packed::kColumns);
    for (int first = 0; first < width; first += slice_width) {
      segment.weights = whole.slice_columns(first, std::min(slice_width, width - first));
      const PlainInput input{{in.values + first, in.stride}, num_rows, segment.weights.columns(), true};
      run_packed(gpu, Projection<PlainInput, 1>(input, num_rows, {&segment, 1}, sum), ring);
    }
  }
}

}  // namespace
}  // namespace few_rows

size_t kept_input_bytes(int width) { return sizeof(KeptInput) + few_rows::staged_bytes(kFewRows, width); }

bool are_few_rows(const Gpu& gpu, int num_rows, int width) {
  using namespace few_rows;
  const int input_bytes = std::max(staged_bytes(num_rows, width), PlainInput::kMostStagedBytes);
  return num_rows <= kFewRows && shared_bytes(kLeastDepth, num_rows, input_bytes) <= gpu.block_shared_bytes;
}

void project_few_rows(const Gpu& gpu, const NormedRows& in, const CudaMatrix& weights, const Destination& out,
                      KeptInput* keep) {
  few_rows::project(gpu, {in, keep}, weights.segments, out);
}

void project_add_few_rows(const Gpu& gpu, Rows<Bf16> in, int num_rows, const CudaMatrix& weights,
                          Rows<float> out) {
  few_rows::project_add(gpu, in, num_rows, weights.segments, out);
}

void feed_few_rows_forward(const Gpu& gpu, const NormedRows& in, const FeedForwardSegments& weights,
                           Bf16* hidden) {
  using namespace few_rows;
  const int width = weights.gate.weights.rows;
  const Rows<Bf16> rows{hidden, width};
  const GatedProjection product{
      {in.num_rows, width / 8}, {in}, {weights.gate.weights, weights.up.weights}, rows};
  weights.needs_decoding() ? run_packed(gpu, product, PackedRing(product.sides)) : run(gpu, product);
  project_add(gpu, rows, in.num_rows, {&weights.down, 1}, in.residual);
}

}  // namespace qwick::cuda
