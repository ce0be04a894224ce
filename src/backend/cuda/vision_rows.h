#pragma once

// What the vision tower does to rows between its products.

#include "backend/cuda/vision_attention.h"
#include "backend/vision_backend.h"

namespace qwick::cuda {

// One group's frames on the card, which may be the same one twice. Only the range's lines need be there.
struct GroupFrames {
  const uint8_t* frames[kPatchFrames] = {};
};

// For a range within one group: values = the patches' scaled pixels, and residual = their learned positions.
// Both start at the range's first patch.
void cut_patches(const Gpu& gpu, const VisionShape& shape, const PatchGrid& grid, PatchRange range,
                 GroupFrames pixels, const float* positions, Rows<Bf16> values, Rows<float> residual);

constexpr int kMostVisionWidth = 2048;

// The rows of both are dense.
void layer_norm(const Gpu& gpu, Rows<float> in, int num_rows, const float* gain, const float* bias,
                Bf16* out);

// Takes the range's rows of [queries | keys | values], turns the first two, and packs all three.
void pack_heads(const Gpu& gpu, const PatchGrid& grid, PatchRange range, Rows<Bf16> projected,
                const PatchHeads& heads);

// The count is a multiple of 4.
void exact_gelu(const Gpu& gpu, const float* in, int count, Bf16* out);

}  // namespace qwick::cuda
