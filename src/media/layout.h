#pragma once

#include <cstddef>
#include <cstdint>

namespace qwick {

constexpr uint8_t kWhite = 255;

struct PixelSize {
  int width = 0;
  int height = 0;

  int64_t area() const { return int64_t{width} * height; }
  size_t row_bytes() const { return size_t{3} * width; }
};

// What makes stored pixels upright: the flips first, then the transposition.
struct Orientation {
  bool flips_x = false;
  bool flips_y = false;
  bool transposes = false;

  PixelSize apply(PixelSize size) const { return transposes ? PixelSize{size.height, size.width} : size; }
};

// A file's pixels, as they are stored: a frame that lies on a white canvas, and most often covers it.
struct Layout {
  PixelSize frame;
  PixelSize canvas = frame;
  int left = 0;
  int top = 0;
  Orientation orientation;

  PixelSize upright() const { return orientation.apply(canvas); }
};

}  // namespace qwick
