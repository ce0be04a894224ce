#pragma once

// The fused operations that a vision tower is made of. Each covers a range of patches, so that an encoding
// can stop after any of them and let the decoder run.

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/vision_rules.h"

namespace qwick {

// A matrix of the tower is BF16, with a multiple of 64 of rows and of columns.
struct LinearWeights {
  std::unique_ptr<Matrix> matrix;
  std::unique_ptr<Vector> bias;
};

struct PatchWeights {
  LinearWeights projection;           // [width, kPatchValues]
  std::unique_ptr<Vector> positions;  // [table_side, table_side, width]
};

// The norm is a LayerNorm over one patch, with kVisionNormEpsilon.
struct VisionStageWeights {
  std::unique_ptr<Vector> norm_gain;
  std::unique_ptr<Vector> norm_bias;
  LinearWeights input;
  LinearWeights output;
};

// The 8-bit pixels of one group, [frames, height, width, RGB]. A single frame stands for two equal ones.
using GroupPixels = std::span<const uint8_t>;

// Both are multiples of kTokenPatches, and the count is from that to VisionTraits::max_range_patches. A range
// may cover several groups, and parts of them.
struct PatchRange {
  int first = 0;
  int count = 0;

  constexpr int end() const { return first + count; }
};

struct VisionTraits {
  int max_range_patches = 0;
  int good_range_patches = 0;  // ranges run best at a multiple of this
};

// The memory of one encoding: a residual stream in FP32, and a query, key and value for each patch. Several
// may be open on a back end, which must outlive them. They are used on its thread, outside begin_step and
// end_step, whether or not steps await collection. Operations run in order, and may do so after they return:
// the host's memory that they were given is in use until `wait` returns.
class VisionBackend {
 public:
  virtual ~VisionBackend() = default;

  virtual VisionTraits traits() const = 0;

  // Drops any earlier encoding, finished or not. The grid has at most the patches that this was opened for.
  virtual void begin(const PatchGrid& grid) = 0;

  // residual = projection * (level * pixel_scale + pixel_offset) + bias + position. `groups` are all of the
  // grid's.
  virtual void embed_patches(PatchRange range, std::span<const GroupPixels> groups,
                             const PatchWeights& weights) = 0;

  // [query | key | value] = input * norm(residual) + bias, and RoPE on the first two.
  virtual void project_heads(PatchRange range, const VisionStageWeights& weights) = 0;

  // residual += output * attention + bias. A query meets every key of its group, with the scale
  // 1 / sqrt(head_size), so all patches must have been through project_heads. May overwrite the range's
  // queries.
  virtual void attend(PatchRange range, const VisionStageWeights& weights) = 0;

  // residual += output * GELU(input * norm(residual) + bias) + bias, with the tanh form of GELU and a hidden
  // width of VisionShape::padded_mlp_width.
  virtual void feed_forward(PatchRange range, const VisionStageWeights& weights) = 0;

  // With x the norms of a token's patches side by side: out = output * GELU(input * x + bias) + bias, with
  // the exact GELU. `out` is the range's [tokens, output_width] in BF16, in the host's ordinary memory.
  virtual void merge(PatchRange range, const VisionStageWeights& weights, std::span<uint16_t> out) = 0;

  // Returns once all operations so far are done.
  virtual void wait() = 0;

  // For checks: the residual stream of all the grid's patches, as dense FP32. These wait for the device.
  virtual std::vector<float> read() = 0;
  virtual void write(std::span<const float> values) = 0;
};

}  // namespace qwick
