#pragma once

// A vision tower's tensors in one canonical layout.

#include <vector>

#include "checkpoint/vision_config.h"
#include "quant/stored_matrix.h"

namespace qwick {

// The matrix may have any format that can be decoded, F32 included.
struct LinearTensors {
  StoredRows weights;
  std::vector<float> bias;
};

struct LayerNormTensors {
  std::vector<float> gain;
  std::vector<float> bias;
};

// A LayerNorm, a projection, attention or a GELU, and another projection.
struct VisionStageTensors {
  LayerNormTensors norm;
  LinearTensors input;
  LinearTensors output;
};

struct VisionBlockTensors {
  VisionStageTensors attention;  // the input's rows are [queries | keys | values]
  VisionStageTensors mlp;
};

struct VisionTensors {
  std::vector<float> patch_weights;  // [width, kPatchValues]
  std::vector<float> patch_bias;
  std::vector<float> positions;  // [table_side, table_side, width]
  std::vector<VisionBlockTensors> blocks;
  VisionStageTensors merger;  // the norm is of one patch, and the input of a token's four
};

struct VisionModel {
  VisionConfig config;
  VisionTensors tensors;
};

}  // namespace qwick
