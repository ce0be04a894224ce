#pragma once

// A plain version of each VisionBackend operation, on all patches at once. See reference.h.

#include "backend/vision_backend.h"
#include "checkpoint/vision_tensors.h"
#include "tests/backend/table.h"

namespace qwick::checks {

struct VisionReference {
  Estimate embed_patches(std::span<const GroupPixels> groups, const LinearTensors& projection,
                         const Table& positions) const;
  // Both project_heads and attend. In a large grid only some rows are computed, and the others are NaN.
  Estimate attend(const Table& residual, const VisionStageTensors& weights) const;
  Estimate feed_forward(const Table& residual, const VisionStageTensors& weights) const;
  Estimate merge(const Table& residual, const VisionStageTensors& weights) const;

  VisionShape shape;
  PatchGrid grid;
};

}  // namespace qwick::checks
