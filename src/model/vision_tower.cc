#include "model/vision_tower.h"

#include <algorithm>

#include "base/error.h"

namespace qwick {
namespace {

// The weights that one patch or token meets.
struct WeightCounts {
  explicit WeightCounts(const VisionShape& shape, int mlp_width)
      : width(shape.width),
        patches(width * kPatchValues),
        heads(3 * width * width),
        rest_of_block(width * width + 2 * width * mlp_width),
        merger(kTokenPatches * width * (shape.merged_width() + shape.output_width)) {}

  size_t width;
  size_t patches;
  size_t heads;
  size_t rest_of_block;
  size_t merger;
};

// A block takes two sweeps, since attention needs the keys and values of all patches at once.
enum class Sweep { kPatches, kHeads, kRestOfBlock, kMerger };

int num_sweeps(int num_blocks) { return 2 * num_blocks + 2; }

Sweep kind_of(int sweep, int num_blocks) {
  if (sweep == 0) return Sweep::kPatches;
  if (sweep == num_sweeps(num_blocks) - 1) return Sweep::kMerger;
  return sweep % 2 == 1 ? Sweep::kHeads : Sweep::kRestOfBlock;
}

double patch_operations(Sweep sweep, const VisionShape& shape, const PatchGrid& grid) {
  const WeightCounts counts(shape, shape.mlp_width);
  const std::array products = {counts.patches, counts.heads,
                               2 * counts.width * grid.group_patches() + counts.rest_of_block,
                               counts.merger / kTokenPatches};
  return 2 * static_cast<double>(products[static_cast<int>(sweep)]);
}

class Loader {
 public:
  Loader(Backend& backend, const std::function<void(size_t)>& on_progress)
      : backend_(backend), on_progress_(on_progress) {}

  PatchWeights patches(const VisionTensors& tensors, int width) {
    PatchWeights weights{
        {padded(tensors.patch_weights, width, kPatchValues), backend_.load_vector(tensors.patch_bias)},
        backend_.load_vector(tensors.positions)};
    report(tensors.positions.size() * sizeof(float));
    return weights;
  }

  VisionStageWeights stage(const VisionStageTensors& tensors) {
    return {backend_.load_vector(tensors.norm.gain), backend_.load_vector(tensors.norm.bias),
            linear(tensors.input), linear(tensors.output)};
  }

 private:
  static StoredRows whole_tiles(int rows, int columns) {
    return {.format = WeightFormat::kBf16,
            .rows = round_up(rows, kColumnMultiple),
            .columns = round_up(columns, kColumnMultiple)};
  }

  void report(size_t bytes) const {
    if (on_progress_) on_progress_(bytes);
  }

  std::unique_ptr<Matrix> load(const StoredRows& rows) {
    auto matrix = backend_.load_matrix({{rows}});
    report(rows.bytes());
    return matrix;
  }

  std::unique_ptr<Matrix> padded(std::span<const float> values, int rows, int columns) {
    StoredRows whole = whole_tiles(rows, columns);
    std::vector<uint16_t> bits(static_cast<size_t>(whole.rows) * whole.columns);
    for (size_t row = 0; row < static_cast<size_t>(rows); ++row) {
      std::ranges::transform(values.subspan(row * columns, columns), &bits[row * whole.columns],
                             [](float value) { return float_to_bf16(value); });
    }
    whole.values = reinterpret_cast<const std::byte*>(bits.data());
    return load(whole);
  }

  std::unique_ptr<Matrix> matrix(const StoredRows& stored) {
    StoredRows whole = whole_tiles(stored.rows, stored.columns);
    if (stored.random) {
      whole.random = stored.random;
      return load(whole);
    }
    const bool is_ready =
        stored.format == whole.format && stored.rows == whole.rows && stored.columns == whole.columns;
    return is_ready ? load(stored) : padded(stored.decode(), stored.rows, stored.columns);
  }

  LinearWeights linear(const LinearTensors& tensors) {
    std::vector<float> bias = tensors.bias;
    bias.resize(round_up<size_t>(bias.size(), kColumnMultiple));
    return {matrix(tensors.weights), backend_.load_vector(bias)};
  }

  Backend& backend_;
  const std::function<void(size_t)>& on_progress_;
};

}  // namespace

size_t vision_weight_bytes(const VisionConfig& config) {
  const VisionShape& shape = config.shape;
  const WeightCounts counts(shape, shape.padded_mlp_width());
  return sizeof(uint16_t) *
             (counts.patches + config.num_blocks * (counts.heads + counts.rest_of_block) + counts.merger) +
         sizeof(float) * shape.table_side * shape.table_side * counts.width;
}

double vision_operations(const VisionConfig& config, const PatchGrid& grid) {
  double operations = 0;
  for (int sweep = 0; sweep < num_sweeps(config.num_blocks); ++sweep) {
    operations += patch_operations(kind_of(sweep, config.num_blocks), config.shape, grid);
  }
  return operations * grid.num_patches();
}

VisionTower::VisionTower(Backend& backend, const VisionModel& model,
                         const std::function<void(size_t)>& on_progress)
    : shape(model.config.shape) {
  Loader load(backend, on_progress);
  patches = load.patches(model.tensors, shape.width);
  for (const VisionBlockTensors& block : model.tensors.blocks) {
    blocks.push_back({load.stage(block.attention), load.stage(block.mlp)});
  }
  merger = load.stage(model.tensors.merger);
}

VisionEncoder::VisionEncoder(Backend& backend, const VisionTower& tower, int max_tokens)
    : tower_(tower),
      max_tokens_(max_tokens),
      device_(backend.open_vision(tower.shape, kTokenPatches * max_tokens)) {}

void VisionEncoder::start(int rows, int columns, std::vector<GroupPixels> groups, std::span<uint16_t> out) {
  abandon();
  if (rows < 1 || columns < 1 || int64_t{rows} * columns > max_tokens_) {
    throw Error("a picture of {} x {} tokens is not within the limit of {}", columns, rows, max_tokens_);
  }
  pass_ = {2 * rows, 2 * columns};
  const auto is_whole = [&](GroupPixels pixels) {
    return pixels.size() == pass_.frame_bytes() || pixels.size() == kPatchFrames * pass_.frame_bytes();
  };
  if (groups.empty() || !std::ranges::all_of(groups, is_whole) ||
      out.size() != groups.size() * rows * columns * tower_.shape.output_width) {
    throw Error("the pixels or the embeddings are not those of {} x {} tokens", columns, rows);
  }
  groups_ = std::move(groups);
  out_ = out;
  begin_pass(0);
}

void VisionEncoder::abandon() {
  if (!groups_.empty()) wait();
  groups_.clear();
}

void VisionEncoder::begin_pass(int first_group) {
  first_group_ = first_group;
  pass_.num_groups = std::min(static_cast<int>(groups_.size()) - first_group,
                              kTokenPatches * max_tokens_ / pass_.group_patches());
  sweep_ = 0;
  next_patch_ = 0;
  device_->begin(pass_);
}

bool VisionEncoder::work(double budget) {
  const auto [most, good] = device_->traits();
  while (!groups_.empty()) {
    const double cost = patch_operations(kind_of(sweep_, tower_.num_blocks()), tower_.shape, pass_);
    const int left = pass_.num_patches() - next_patch_;
    int count = static_cast<int>(std::clamp<double>(budget / cost, good, most));
    count = left <= count ? left : count / good * good;
    run({next_patch_, count});
    budget -= cost * count;

    next_patch_ += count;
    if (next_patch_ == pass_.num_patches()) {
      next_patch_ = 0;
      if (++sweep_ == num_sweeps(tower_.num_blocks())) {
        const int next_group = first_group_ + pass_.num_groups;
        next_group < std::ssize(groups_) ? begin_pass(next_group) : abandon();
      }
    }
    if (budget < cost * good) break;
  }
  return groups_.empty();
}

void VisionEncoder::run(PatchRange range) {
  const int block = (sweep_ - 1) / 2;
  switch (kind_of(sweep_, tower_.num_blocks())) {
    case Sweep::kPatches:
      device_->embed_patches(range, std::span(groups_).subspan(first_group_, pass_.num_groups),
                             tower_.patches);
      break;
    case Sweep::kHeads: device_->project_heads(range, tower_.blocks[block].attention); break;
    case Sweep::kRestOfBlock:
      device_->attend(range, tower_.blocks[block].attention);
      device_->feed_forward(range, tower_.blocks[block].mlp);
      break;
    case Sweep::kMerger: {
      const size_t patch_values = tower_.shape.output_width / kTokenPatches;
      const size_t first_patch = static_cast<size_t>(first_group_) * pass_.group_patches() + range.first;
      device_->merge(range, tower_.merger,
                     out_.subspan(first_patch * patch_values, range.count * patch_values));
    }
  }
}

}  // namespace qwick
