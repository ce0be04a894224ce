#pragma once

// The shape of a vision tower, and what it wants of its pictures.

#include <array>
#include <cstdint>

#include "base/numbers.h"

namespace qwick {

constexpr int kPatchSide = 16;  // in pixels
constexpr int kPatchFrames = 2;
constexpr int kPatchValues = 3 * kPatchFrames * kPatchSide * kPatchSide;  // [channel, frame, y, x]
constexpr int kTokenPatches = 4;                                          // a square of them becomes a token
constexpr int kTokenSide = 2 * kPatchSide;

constexpr float kVisionNormEpsilon = 1e-6F;

// RoPE turns all of a head, in pairs (i, i + head_size / 2). With n = head_size / 4, pair i has the frequency
// kVisionRopeBase^(-(i % n) / n), and its position is the patch's row if i < n, and else its column.
constexpr float kVisionRopeBase = 10'000;

struct VisionShape {
  int width = 0;  // a multiple of 64
  int num_heads = 0;
  int head_size = 0;  // 64 or 72
  int mlp_width = 0;
  int output_width = 0;  // the decoder's hidden size
  int table_side = 48;   // of the square of learned positions
  // For red, green and blue: the tower takes level * scale + offset.
  std::array<float, 3> pixel_scales = {1 / 127.5F, 1 / 127.5F, 1 / 127.5F};
  std::array<float, 3> pixel_offsets = {-1, -1, -1};

  constexpr int merged_width() const { return kTokenPatches * width; }
  // What a back end sees of the MLP: zeros are added up to a whole number of columns.
  constexpr int padded_mlp_width() const { return round_up(mlp_width, 64); }
};

struct VisionTokens {
  TokenId start = 248'053;
  TokenId end = 248'054;
  TokenId image_pad = 248'056;
  TokenId video_pad = 248'057;
};

// The defaults are the published ones.
struct VisionConfig {
  VisionShape shape;
  int num_blocks = 0;
  VisionTokens tokens;
  int64_t min_picture_pixels = 65'536;
  int64_t max_picture_pixels = 16'777'216;
  int64_t min_video_pixels = 4'096;  // of all frames together
  int64_t max_video_pixels = 25'165'824;
  double frames_per_second = 2;  // taken from a video
  int min_frames = 4;
  int max_frames = 768;
};

}  // namespace qwick
