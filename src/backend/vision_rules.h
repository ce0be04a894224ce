#pragma once

// Where a patch lies, written once. All of it is constexpr, so GPU kernels call it too.

#include <cstddef>

#include "checkpoint/vision_config.h"

namespace qwick {

struct PatchPlace {
  int group = 0;
  int row = 0;  // in patches
  int column = 0;
};

// The patches of equally large groups: pictures, or pairs of frames. They are numbered group by group, then
// token by token along the rows, then along the rows of the token's square.
struct PatchGrid {
  int rows = 0;  // of patches, so both are even
  int columns = 0;
  int num_groups = 1;

  constexpr int group_patches() const { return rows * columns; }
  constexpr int num_patches() const { return num_groups * group_patches(); }
  constexpr int num_tokens() const { return num_patches() / kTokenPatches; }
  constexpr size_t line_bytes() const { return size_t{3} * kPatchSide * columns; }
  constexpr size_t frame_bytes() const { return line_bytes() * kPatchSide * rows; }

  constexpr PatchPlace place(int patch) const {
    const int token = patch % group_patches() / kTokenPatches;
    return {patch / group_patches(), token / (columns / 2) * 2 + patch / 2 % 2,
            token % (columns / 2) * 2 + patch % 2};
  }
};

// One axis of the bilinear reading of the position table, whose corners meet those of the grid.
struct TableTaps {
  int low = 0;
  int high = 0;
  float high_weight = 0;  // `low` has the rest
};

constexpr TableTaps table_taps(int index, int count, int table_side) {
  const int scaled = index * (table_side - 1);
  const int low = scaled / (count - 1);
  return {low, low + 1 < table_side ? low + 1 : low,
          static_cast<float>(scaled % (count - 1)) / static_cast<float>(count - 1)};
}

}  // namespace qwick
