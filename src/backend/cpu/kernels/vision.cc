// The vision tower's operations, on the decoder's products. Each runs to its end before it returns.

#include "backend/cpu/kernels/vision.h"

#include "backend/cpu/kernels/product.h"
#include "backend/cpu/kernels/vision_attention.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

// Whole tiles of products and of queries, on every instruction set.
constexpr int kGoodRangePatches = 96;
constexpr int kMaxRangePatches = 12 * kGoodRangePatches;

// The most values that a product takes or gives for one patch.
int scratch_width(const VisionShape& shape) {
  return std::max(
      {kPatchValues, 3 * shape.width, shape.padded_mlp_width(), shape.output_width / kTokenPatches});
}

size_t scratch_values(const VisionShape& shape, int max_patches) {
  return static_cast<size_t>(std::min(max_patches, kMaxRangePatches)) * scratch_width(shape);
}

// Replaces each vector of `values` by change(vector, its index).
template <typename Change>
HWY_INLINE void update(float* values, int size, const Change& change) {
  for (int i = 0; i < size; i += kLanes) store(change(load(values + i), i), values + i);
}

void add_scaled(const float* addends, float factor, int size, float* sums) {
  update(sums, size,
         [&](Floats sum, int i) HWY_ATTR { return hn::MulAdd(load(addends + i), splat(factor), sum); });
}

void layer_norm(const float* values, const VisionStageWeights& weights, int size, float* out) {
  Floats sums = splat(0);
  for (int i = 0; i < size; i += kLanes) sums = hn::Add(sums, load(values + i));
  const Floats mean = splat(sum_of(sums) / static_cast<float>(size));
  for (int i = 0; i < size; i += kLanes) store(hn::Sub(load(values + i), mean), out + i);
  scale(out, inverse_rms(out, size, kVisionNormEpsilon), floats_of(weights.norm_gain.get()), size, out);
  add_scaled(floats_of(weights.norm_bias.get()), 1, size, out);
}

// (1 + tanh(y)) / 2 is the sigmoid of 2y.
void tanh_gelu(float* values, int size) {
  constexpr float kSlope = 2 * std::numbers::sqrt2_v<float> * std::numbers::inv_sqrtpi_v<float>;
  update(values, size, [](Floats x, int) HWY_ATTR {
    return hn::Mul(x,
                   sigmoid(hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(0.044715F * kSlope), splat(kSlope)))));
  });
}

float exact_gelu(float x) { return x * (1 + std::erf(x / std::numbers::sqrt2_v<float>)) / 2; }

class CpuVision : public VisionBackend {
 public:
  CpuVision(const VisionShape& shape, int max_patches, ThreadPool& pool)
      : shape_(shape),
        max_patches_(max_patches),
        pool_(pool),
        residual_(max_patches, shape.width),
        attention_(shape, max_patches, pool),
        scratch_(std::min(max_patches, kMaxRangePatches), scratch_width(shape)),
        operand_(scratch_values(shape, max_patches)) {}

  VisionTraits traits() const override { return {kMaxRangePatches, kGoodRangePatches}; }

  void begin(const PatchGrid& grid) override {
    if (grid.num_patches() > max_patches_) {
      throw Error("{} patches are beyond the limit of {}", grid.num_patches(), max_patches_);
    }
    grid_ = grid;
    attention_.begin(grid);
  }

  void embed_patches(PatchRange range, std::span<const GroupPixels> groups,
                     const PatchWeights& weights) override {
    add_product(range, weights.projection, [&](int row, float* values) {
      const PatchPlace place = grid_.place(range.first + row);
      cut_patch(place, groups[place.group], values);
      read_position(place, floats_of(weights.positions.get()), residual_.row(range.first + row));
    });
  }

  void project_heads(PatchRange range, const VisionStageWeights& weights) override {
    project_normed(range, weights);
    attention_.rotate_and_keep(range, scratch_);
  }

  void attend(PatchRange range, const VisionStageWeights& weights) override {
    attention_.run(range, scratch_);
    add_product(range, weights.output, [](int, float*) {});
  }

  void feed_forward(PatchRange range, const VisionStageWeights& weights) override {
    project_normed(range, weights);
    add_product(range, weights.output,
                [&](int, float* values) { tanh_gelu(values, shape_.padded_mlp_width()); });
  }

  void merge(PatchRange range, const VisionStageWeights& weights, std::span<uint16_t> out) override {
    const int num_tokens = range.count / kTokenPatches;
    transform(num_tokens, kTokenPatches, weights.input, [&](int token, float* values) {
      for (int i = 0; i < kTokenPatches; ++i) {
        layer_norm(residual_.row(range.first + token * kTokenPatches + i), weights, shape_.width,
                   values + i * shape_.width);
      }
    });
    transform(num_tokens, kTokenPatches, weights.output, [&](int, float* values) {
      std::transform(values, values + shape_.merged_width(), values, exact_gelu);
    });
    pool_.for_each_in_runs(num_tokens, [&](int token, int) {
      const float* values = scratch_.row(token * kTokenPatches);
      std::transform(values, values + shape_.output_width,
                     &out[static_cast<size_t>(token) * shape_.output_width],
                     [](float value) { return float_to_bf16(value); });
    });
  }

  void wait() override {}

  std::vector<float> read() override { return {residual_.row(0), residual_.row(grid_.num_patches())}; }
  void write(std::span<const float> values) override { std::ranges::copy(values, residual_.row(0)); }

 private:
  void cut_patch(const PatchPlace& place, GroupPixels pixels, float* out) const {
    const size_t frame_step = pixels.size() - grid_.frame_bytes();  // 0 where one frame stands for both
    const uint8_t* corner = &pixels[kPatchSide * (place.row * grid_.line_bytes() + size_t{3} * place.column)];
    for (int channel = 0; channel < 3; ++channel) {
      const float factor = shape_.pixel_scales[channel];
      const float offset = shape_.pixel_offsets[channel];
      for (int line = 0; line < kPatchFrames * kPatchSide; ++line) {
        const uint8_t* levels =
            corner + line / kPatchSide * frame_step + line % kPatchSide * grid_.line_bytes();
        for (int x = 0; x < kPatchSide; ++x)
          *out++ = static_cast<float>(levels[3 * x + channel]) * factor + offset;
      }
    }
  }

  void read_position(const PatchPlace& place, const float* table, float* out) const {
    const int side = shape_.table_side;
    const auto weighted = [](const TableTaps& taps) {
      return std::array{std::pair{taps.low, 1 - taps.high_weight}, std::pair{taps.high, taps.high_weight}};
    };
    std::fill_n(out, shape_.width, 0);
    for (const auto& [row, row_weight] : weighted(table_taps(place.row, grid_.rows, side))) {
      for (const auto& [column, column_weight] : weighted(table_taps(place.column, grid_.columns, side))) {
        add_scaled(table + (row * side + column) * shape_.width, row_weight * column_weight, shape_.width,
                   out);
      }
    }
  }

  // The input of a product. Its row i is what prepare(i, values) leaves in the scratch's row i * spacing.
  template <typename Prepare>
  Operand gather(int num_rows, int spacing, const PackedMatrix& matrix, const Prepare& prepare) {
    const Operand in = operand_.view(num_rows, matrix.columns(), matrix.depths());
    pool_.for_each_in_runs(num_rows, [&](int row, int) HWY_ATTR {
      float* values = scratch_.row(row * spacing);
      prepare(row, values);
      in.put(row, 0, values, in.columns());
    });
    return in;
  }

  // Leaves the product and its bias in the same rows of the scratch.
  template <typename Prepare>
  void transform(int num_rows, int spacing, const LinearWeights& weights, const Prepare& prepare) {
    const PackedMatrix& matrix = packed(*weights.matrix);
    project(gather(num_rows, spacing, matrix, prepare), matrix,
            {scratch_.row(0), spacing * scratch_.stride, false, floats_of(weights.bias.get())}, pool_);
  }

  // Adds the product and its bias to the residual stream.
  template <typename Prepare>
  void add_product(PatchRange range, const LinearWeights& weights, const Prepare& prepare) {
    const PackedMatrix& matrix = packed(*weights.matrix);
    const Operand in = gather(range.count, 1, matrix, [&](int row, float* values) {
      prepare(row, values);
      add_scaled(floats_of(weights.bias.get()), 1, shape_.width, residual_.row(range.first + row));
    });
    project(in, matrix, {residual_.row(range.first), residual_.stride, true}, pool_);
  }

  void project_normed(PatchRange range, const VisionStageWeights& weights) {
    transform(range.count, 1, weights.input, [&](int row, float* values) {
      layer_norm(residual_.row(range.first + row), weights, shape_.width, values);
    });
  }

  VisionShape shape_;
  int max_patches_;
  ThreadPool& pool_;
  PatchGrid grid_;
  FloatRows residual_;
  VisionAttention attention_;
  FloatRows scratch_;  // a row for each patch of a range
  OperandBuffer operand_;
};

}  // namespace

std::unique_ptr<VisionBackend> open_cpu_vision(const VisionShape& shape, int max_patches, ThreadPool& pool) {
  return std::make_unique<CpuVision>(shape, max_patches, pool);
}

size_t cpu_vision_bytes(const VisionShape& shape, int max_patches) {
  const size_t num_values = scratch_values(shape, max_patches);
  return sizeof(float) * (static_cast<size_t>(max_patches) * shape.width + num_values) +
         OperandBuffer::bytes(num_values) + VisionAttention::bytes(shape, max_patches);
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
