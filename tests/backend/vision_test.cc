// The vision tower's operations. Each case runs in the largest ranges, and again in ragged ones.

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "tests/backend/models.h"
#include "tests/backend/rig.h"
#include "tests/backend/test_matrix.h"
#include "tests/backend/vision_reference.h"

namespace qwick::checks {
namespace {

constexpr VisionShape kHeadsOf64{128, 2, 64, 272, 256};
constexpr VisionShape kHeadsOf72{576, 8, 72, 208, 64, 7, {0.01F, 0.02F, 0.005F}, {-1, -2, 0.25F}};

using Grids = std::vector<PatchGrid>;

// Groups of one token, groups that end on no tile's edge, and one that is wider than the position table.
Grids small_grids() { return {{2, 2}, {10, 14}, {2, 2, 9}, {2, 6, 3}, {2, 66, 2}}; }

class VisionCase {
 public:
  VisionCase(const VisionShape& shape, Grids grids) : shape_(shape), grids_(std::move(grids)) {}

  void embed_patches() {
    const LinearTensors projection = draw_linear(shape_.width, kPatchValues);
    const Table positions = random_.table(shape_.table_side * shape_.table_side, shape_.width);
    std::vector<std::vector<uint8_t>> frames;
    std::vector<std::vector<GroupPixels>> groups;
    for (const PatchGrid& grid : grids_) {
      groups.emplace_back();
      for (int group = 0; group < grid.num_groups; ++group) {
        std::vector<uint8_t>& levels = frames.emplace_back(grid.frame_bytes() * (group % 3 == 0 ? 1 : 2));
        for (uint8_t& level : levels) level = random_.below(256);
        groups.back().emplace_back(levels);
      }
      inputs_.emplace_back(grid.num_patches(), shape_.width, NAN);
      expected_.push_back(VisionReference{shape_, grid}.embed_patches(groups.back(), projection, positions));
    }
    run("embed_patches", [&](Trial& trial) {
      const PatchWeights weights{load(trial.backend, projection),
                                 trial.backend.load_vector(positions.values)};
      trial.each_grid([&](int index) {
        trial.sweep([&](PatchRange range) { trial.vision->embed_patches(range, groups[index], weights); });
        return trial.residual();
      });
    });
  }

  // Scores have a deviation of about `sharpness`. They are lowered by about `sinking` squared over 8, through
  // the column of each head that RoPE turns least.
  void attend(float sharpness = 2.5F, float sinking = 0) {
    VisionStageTensors tensors = draw_stage(shape_.width, 3 * shape_.width, shape_.width, shape_.width);
    for (float& gain : tensors.norm.gain) gain *= std::sqrt(sharpness);
    for (int column = shape_.head_size - 1; column < shape_.width; column += shape_.head_size) {
      tensors.input.bias[column] += sinking;
      tensors.input.bias[shape_.width + column] -= sinking;
    }
    solve(&VisionReference::attend, tensors);
    run("attend", [&](Trial& trial) {
      const VisionStageWeights weights = load(trial.backend, tensors);
      const auto project = [&](PatchRange range) { trial.vision->project_heads(range, weights); };
      trial.each_grid(
          [&](int) {
            trial.sweep(project);
            trial.sweep([&](PatchRange range) { trial.vision->attend(range, weights); });
            return trial.residual();
          },
          project);
    });
  }

  void feed_forward() {
    const int hidden = shape_.padded_mlp_width();
    const VisionStageTensors tensors = draw_stage(shape_.width, hidden, hidden, shape_.width);
    solve(&VisionReference::feed_forward, tensors);
    run("feed_forward", [&](Trial& trial) {
      const VisionStageWeights weights = load(trial.backend, tensors);
      trial.each_grid([&](int) {
        trial.sweep([&](PatchRange range) { trial.vision->feed_forward(range, weights); });
        return trial.residual();
      });
    });
  }

  void merge() {
    const int hidden = shape_.merged_width();
    const int width = shape_.output_width;
    const VisionStageTensors tensors = draw_stage(hidden, hidden, hidden, width);
    solve(&VisionReference::merge, tensors);
    run("merge", [&](Trial& trial) {
      const VisionStageWeights weights = load(trial.backend, tensors);
      trial.each_grid([&](int index) {
        std::vector<uint16_t> out(grids_[index].num_tokens() * width, 0xffff);
        trial.sweep([&](PatchRange range) {
          trial.vision->merge(range, weights,
                              std::span(out).subspan(range.first / kTokenPatches * width,
                                                     range.count / kTokenPatches * width));
        });
        trial.vision->wait();
        Table embeddings(grids_[index].num_tokens(), width);
        std::ranges::transform(out, embeddings.values.begin(), bf16_to_float);
        return embeddings;
      });
    });
  }

  // The two forms of GELU are less than a rounding apart, except far below zero, where they are tiny.
  void keep_activations_negative() { hidden_mean_ = -4; }

  void all() {
    embed_patches();
    attend();
    feed_forward();
    merge();
  }

 private:
  using RangeAction = std::function<void(PatchRange)>;

  // The case on one back end.
  struct Trial {
    void sweep(const RangeAction& action) {
      for (int first = 0, count = 0; first < grid.num_patches(); first += count) {
        const int wanted =
            is_ragged ? kTokenPatches * (1 + random.below(grid.num_tokens() / 3 + 2)) : INT_MAX;
        count = std::min({wanted, vision->traits().max_range_patches, grid.num_patches() - first});
        action({first, count});
      }
    }

    // `spoil` is given an earlier encoding that is all NaN, of which nothing may be left.
    void each_grid(const std::function<Table(int)>& compute, const RangeAction& spoil = {}) {
      for (int index = 0; index < 2 * std::ssize(owner.grids_); ++index) {
        if (spoil) {
          is_ragged = false;
          vision->begin(grid = {2, owner.max_patches() / 2});
          vision->write(Table(grid.num_patches(), owner.shape_.width, NAN).values);
          sweep(spoil);
        }
        is_ragged = index % 2 == 1;
        vision->begin(grid = owner.grids_[index / 2]);
        vision->write(owner.inputs_[index / 2].values);
        verdict.compare(fmt::format("{} of {}x{}{}", grid.num_groups, grid.rows, grid.columns,
                                    is_ragged ? " ragged" : ""),
                        compute(index / 2), owner.expected_[index / 2]);
      }
    }

    Table residual() const { return {owner.shape_.width, vision->read()}; }

    const VisionCase& owner;
    Backend& backend;
    Verdict& verdict;
    std::unique_ptr<VisionBackend> vision = backend.open_vision(owner.shape_, owner.max_patches());
    Random random{3};
    PatchGrid grid;
    bool is_ragged = false;
  };

  int max_patches() const { return std::ranges::max(grids_, {}, &PatchGrid::num_patches).num_patches(); }

  LinearTensors draw_linear(int outputs, int inputs) {
    return {store_.draw(WeightFormat::kBf16, outputs, inputs).parts[0], random_.normals(outputs, 0, 0.5F)};
  }

  VisionStageTensors draw_stage(int inputs, int projected, int mixed, int outputs) {
    VisionStageTensors tensors{
        {random_.normals(shape_.width, 1, 0.3F), random_.normals(shape_.width, 0, 0.3F)},
        draw_linear(projected, inputs),
        draw_linear(outputs, mixed)};
    if (hidden_mean_ == 0) return tensors;
    for (float& gain : tensors.norm.gain) gain /= 16;
    for (float& bias : tensors.norm.bias) bias = 0;
    tensors.input.bias = random_.normals(projected, hidden_mean_, 0.1F);
    tensors.output.bias.assign(outputs, 0);
    return tensors;
  }

  static LinearWeights load(Backend& backend, const LinearTensors& tensors) {
    return {backend.load_matrix({{tensors.weights}}), backend.load_vector(tensors.bias)};
  }

  static VisionStageWeights load(Backend& backend, const VisionStageTensors& tensors) {
    return {backend.load_vector(tensors.norm.gain), backend.load_vector(tensors.norm.bias),
            load(backend, tensors.input), load(backend, tensors.output)};
  }

  // Rows differ in their mean and size. Some are so small that the norm's epsilon counts, and some have a
  // channel as large as a trained tower's last blocks have.
  Table draw_residual(int num_patches) {
    Table rows;
    for (int patch = 0; patch < num_patches; ++patch) {
      const float size = patch % 7 == 3 ? 1e-3F : random_.uniform(0.5F, 4);
      rows.append({shape_.width, random_.normals(shape_.width, random_.normal(0, size), size)});
      if (patch % 11 == 5) rows[patch][patch % shape_.width] = 3000;
    }
    return rows;
  }

  void solve(decltype(&VisionReference::attend) operation, const VisionStageTensors& tensors) {
    for (const PatchGrid& grid : grids_) {
      inputs_.push_back(draw_residual(grid.num_patches()));
      expected_.push_back((VisionReference{shape_, grid}.*operation)(inputs_.back(), tensors));
    }
  }

  void run(const char* operation, const std::function<void(Trial&)>& body) {
    const StepLimits limits{.max_rows = 1, .max_logit_rows = 1, .num_slots = 1, .max_length = 1};
    on_each_backend(fmt::format("vision {} {}x{}", operation, shape_.num_heads, shape_.head_size),
                    small_dense(), limits, [&](Rig& rig, Verdict& verdict) {
                      Trial trial{*this, rig.backend(), verdict};
                      body(trial);
                    });
    inputs_.clear();
    expected_.clear();
  }

  VisionShape shape_;
  Grids grids_;
  float hidden_mean_ = 0;
  Random random_{21};
  MatrixStore store_{22};
  std::vector<Table> inputs_;  // for each grid
  std::vector<Estimate> expected_;
};

TEST(Vision, QuickHeadsOf64) { VisionCase(kHeadsOf64, small_grids()).all(); }
TEST(Vision, QuickHeadsOf72) { VisionCase(kHeadsOf72, {{2, 2}, {10, 14}, {2, 6, 3}}).all(); }

TEST(Vision, EachStageHasItsOwnGelu) {
  VisionCase tails(kHeadsOf64, {{4, 6}});
  tails.keep_activations_negative();
  tails.feed_forward();
  tails.merge();
}

// A few keys take all the weight, and a late one may outweigh all before it by more than FP32's range.
TEST(Vision, SharpAttention) {
  VisionCase(kHeadsOf64, {{18, 30}}).attend(30);
  VisionCase(kHeadsOf72, {{14, 22}}).attend(30);
}

// The first has a few scores whose powers overflow, at any key, and the second only such as underflow.
TEST(Vision, ScoresBeyondTheRangeOfTheirPowers) {
  VisionCase(kHeadsOf64, {{18, 30}}).attend(16);
  VisionCase(kHeadsOf64, {{10, 14}}).attend(1, 40);
}

TEST(Vision, ManyPatches) {
  const Grids grids = {is_on_cuda() ? PatchGrid{118, 170} : PatchGrid{50, 54}, {18, 22, 5}};
  VisionCase(kHeadsOf64, grids).all();
  if (is_on_cuda()) VisionCase(kHeadsOf72, {{70, 122}, {18, 22, 5}}).all();
}

TEST(Vision, RealShapes) {
  const Grids grids = is_on_cuda() ? Grids{{28, 28}, {6, 10, 3}} : Grids{{2, 10, 3}};
  VisionCase({768, 12, 64, 3072, 1024}, grids).all();
  VisionCase({1152, 16, 72, 4304, 5120}, grids).all();
  if (is_on_cuda()) VisionCase({1024, 16, 64, 4096, 2560}, grids).all();
}

}  // namespace
}  // namespace qwick::checks
