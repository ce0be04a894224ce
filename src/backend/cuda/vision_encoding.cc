#include "backend/cuda/vision_encoding.h"

#include <algorithm>

#include "backend/cuda/resources.h"
#include "backend/cuda/tiled_product.h"
#include "backend/cuda/vision_rows.h"
#include "base/error.h"

namespace qwick::cuda {
namespace {

// Towers have 12 or 16 heads, so the attention of a good range fills the card a whole number of times.
VisionTraits range_sizes(const Gpu& gpu) {
  const int good = kMostTileQueries * std::max(gpu.num_sms / 4, 1);
  return {.max_range_patches = 2 * good, .good_range_patches = good};
}

struct Memory {
  Memory(const Gpu& gpu, const VisionShape& shape, size_t max_patches, Arena& arena) {
    residual = {arena.take<float>(max_patches * shape.width), shape.width};
    const auto take_heads = [&](int columns) {
      PackedHeads packed{.num_rows = round_up(static_cast<int>(max_patches), kCellSide) + kMostTileQueries,
                         .num_cells = columns / kCellSide};
      packed.bytes = arena.take<char>(shape.num_heads * packed.head_bytes());
      return packed;
    };
    heads = {take_heads(query_columns(shape.head_size)), take_heads(shape.head_size),
             take_heads(shape.head_size), shape.num_heads};
    const size_t range = std::min<size_t>(max_patches, range_sizes(gpu).max_range_patches);
    narrow = arena.take<Bf16>(range * std::max(shape.width, kPatchValues));
    const int widest =
        std::max({3 * shape.width, shape.padded_mlp_width(), shape.output_width / kTokenPatches});
    wide = arena.take<Bf16>(std::max(range * widest, max_patches * kPatchValues / sizeof(Bf16)));
  }

  Rows<float> residual;
  PatchHeads heads;
  // Scratch for one operation. Products go from one to the other, and `wide` also takes a group's pixels.
  Bf16* narrow;
  Bf16* wide;
};

class Encoding : public VisionBackend {
 public:
  Encoding(const Gpu& gpu, const VisionShape& shape, int max_patches)
      : gpu_(gpu),
        shape_(shape),
        bytes_(allocate(vision_bytes(gpu, shape, max_patches))),
        arena_(bytes_.get()),
        memory_(gpu, shape, max_patches, arena_) {
    check(cudaMemsetAsync(bytes_.get(), 0, arena_.used_bytes(), gpu_.stream), "filling memory");
  }

  VisionTraits traits() const override { return range_sizes(gpu_); }

  void begin(const PatchGrid& grid) override {
    grid_ = grid;
    // Attention reads past the last patch, and a weight of 0 would not cancel a stale NaN.
    const int first_row = grid.num_patches() / kCellSide * kCellSide;
    const int num_rows = round_up(grid.num_patches(), kCellSide) - first_row + kMostTileQueries;
    for (const PackedHeads& packed : {memory_.heads.queries, memory_.heads.keys, memory_.heads.values}) {
      check(cudaMemset2DAsync(packed.at(0, first_row), packed.head_bytes(), 0, packed.bytes_of(num_rows),
                              shape_.num_heads, gpu_.stream),
            "filling memory");
    }
  }

  void embed_patches(PatchRange range, std::span<const GroupPixels> groups,
                     const PatchWeights& weights) override {
    const Rows<Bf16> values{memory_.narrow, kPatchValues};
    for (int first = range.first; first < range.end();) {
      const PatchRange part = within_group(first, range.end());
      cut_patches(gpu_, shape_, grid_, part, send_pixels(part, groups[grid_.place(first).group]),
                  floats(weights.positions.get()), {values[first - range.first], values.stride},
                  residual(part));
      first = part.end();
    }
    project_add(memory_.narrow, weights.projection, range);
  }

  void project_heads(PatchRange range, const VisionStageWeights& weights) override {
    const Rows<Bf16> projected{memory_.wide, 3 * shape_.width};
    norm(range, weights);
    project(memory_.narrow, range.count, weights.input,
            {Destination::kStoreBf16, projected.values, projected.stride});
    pack_heads(gpu_, grid_, range, projected, memory_.heads);
  }

  void attend(PatchRange range, const VisionStageWeights& weights) override {
    const int group_patches = grid_.group_patches();
    // The end of one group, whole groups, and the start of another.
    for (int first = range.first; first < range.end();) {
      const int count = within_group(first, range.end()).count;
      const VisionAttention attention{
          .heads = memory_.heads,
          .first_row = first / group_patches * group_patches,
          .group_rows = group_patches,
          .num_groups = count == group_patches ? (range.end() - first) / group_patches : 1,
          .first_query = first % group_patches,
          .num_queries = count,
          .out = {memory_.narrow + static_cast<size_t>(first - range.first) * shape_.width, shape_.width}};
      gpu_.is_hopper ? attend_patches_on_hopper(gpu_, attention)
                     : attend_patches_on_any_card(gpu_, attention);
      first += attention.num_groups * count;
    }
    project_add(memory_.narrow, weights.output, range);
  }

  void feed_forward(PatchRange range, const VisionStageWeights& weights) override {
    norm(range, weights);
    project(memory_.narrow, range.count, weights.input,
            {.values = memory_.wide, .stride = shape_.padded_mlp_width(), .has_gelu = true});
    project_add(memory_.wide, weights.output, range);
  }

  void merge(PatchRange range, const VisionStageWeights& weights, std::span<uint16_t> out) override {
    const int num_tokens = range.count / kTokenPatches;
    auto* hidden = reinterpret_cast<float*>(memory_.wide);
    norm(range, weights);
    project(memory_.narrow, num_tokens, weights.input,
            {Destination::kStoreF32, hidden, shape_.merged_width()});
    exact_gelu(gpu_, hidden, num_tokens * shape_.merged_width(), memory_.narrow);
    project(memory_.narrow, num_tokens, weights.output,
            {Destination::kStoreBf16, memory_.wide, shape_.output_width});
    copy(out.data(), memory_.wide, out.size_bytes());
  }

  void wait() override { check(cudaStreamSynchronize(gpu_.stream), "encoding a picture"); }

  std::vector<float> read() override {
    std::vector<float> values(static_cast<size_t>(grid_.num_patches()) * shape_.width);
    copy(values.data(), memory_.residual.values, std::span(values).size_bytes());
    wait();
    return values;
  }

  void write(std::span<const float> values) override {
    copy(memory_.residual.values, values.data(), values.size_bytes());
    wait();
  }

 private:
  // As many of the patches [first, end) as lie in the group of the first.
  PatchRange within_group(int first, int end) const {
    return {first, std::min(end - first, grid_.group_patches() - first % grid_.group_patches())};
  }

  Rows<float> residual(PatchRange range) const { return {memory_.residual[range.first], shape_.width}; }

  // Sends the lines that a range within one group touches.
  GroupFrames send_pixels(PatchRange range, GroupPixels pixels) const {
    const size_t patch_row_bytes = kPatchSide * grid_.line_bytes();
    const size_t first = grid_.place(range.first).row * patch_row_bytes;
    const size_t end = (grid_.place(range.end() - 1).row + 1) * patch_row_bytes;
    auto* frames = reinterpret_cast<uint8_t*>(memory_.wide);
    for (size_t frame = 0; frame < pixels.size(); frame += grid_.frame_bytes()) {
      copy(frames + frame + first, &pixels[frame + first], end - first);
    }
    return {frames, frames + pixels.size() - grid_.frame_bytes()};
  }

  void norm(PatchRange range, const VisionStageWeights& weights) const {
    layer_norm(gpu_, residual(range), range.count, floats(weights.norm_gain.get()),
               floats(weights.norm_bias.get()), memory_.narrow);
  }

  // The rows of `in` and of `out` are dense.
  void project(Bf16* in, int num_rows, const LinearWeights& weights, Destination out) const {
    const Segment& segment = own(*weights.matrix).segments.front();
    out.bias = floats(weights.bias.get());
    multiply(gpu_, {.dense = {segment},
                    .width = out.stride,
                    .num_dense_rows = num_rows,
                    .in = {.bytes = {reinterpret_cast<uint8_t*>(in), 2 * segment.weights.columns()}},
                    .out = out});
  }

  void project_add(Bf16* in, const LinearWeights& weights, PatchRange range) const {
    project(in, range.count, weights, {Destination::kAddF32, residual(range).values, shape_.width});
  }

  void copy(void* to, const void* from, size_t bytes) const {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu_.stream), "encoding a picture");
  }

  const Gpu& gpu_;
  VisionShape shape_;
  DeviceBytes bytes_;
  Arena arena_;
  Memory memory_;
  PatchGrid grid_;
};

}  // namespace

std::unique_ptr<VisionBackend> open_vision(const Gpu& gpu, const VisionShape& shape, int max_patches) {
  if (shape.width > kMostVisionWidth) {
    throw Error("the vision tower is {} wide, and the GPU takes at most {}. Pass --language-model-only",
                shape.width, kMostVisionWidth);
  }
  return std::make_unique<Encoding>(gpu, shape, max_patches);
}

size_t vision_bytes(const Gpu& gpu, const VisionShape& shape, int max_patches) {
  Arena sizes;
  const Memory unused(gpu, shape, max_patches, sizes);
  return sizes.used_bytes();
}

}  // namespace qwick::cuda
