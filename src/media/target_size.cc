#include "media/target_size.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"

namespace qwick {
namespace {

constexpr int kMaxAspectRatio = 200;

// Ties go to the even multiple.
int nearest_multiple(int value, int step) {
  return static_cast<int>(std::nearbyint(static_cast<double>(value) / step)) * step;
}

PixelRange asked_range(PixelRange range, const MediaOptions& options) {
  if (options.min_pixels.value_or(0) < 0) {
    throw InvalidRequest("min_pixels is {}, but cannot be negative", *options.min_pixels);
  }
  if (options.max_pixels.value_or(1) < 1) {
    throw InvalidRequest("max_pixels is {}, but must be positive", *options.max_pixels);
  }
  range.max = std::min(range.max, options.max_pixels.value_or(range.max));
  range.min = std::min(range.max, options.min_pixels.value_or(range.min));
  return range;
}

PixelSize shrink(PixelSize size, int num_frames, int64_t max_pixels, int step) {
  const double ratio =
      std::sqrt(static_cast<double>(num_frames * size.area()) / static_cast<double>(max_pixels));
  const auto side = [&](int length) { return std::max(static_cast<int>(length / ratio / step), 1) * step; };
  return {side(size.width), side(size.height)};
}

PixelSize enlarge(PixelSize size, int num_frames, int64_t min_pixels, int step) {
  const double ratio =
      std::sqrt(static_cast<double>(min_pixels) / static_cast<double>(num_frames * size.area()));
  const auto side = [&](int length) { return static_cast<int>(std::ceil(length * ratio / step)) * step; };
  return {side(size.width), side(size.height)};
}

PixelSize fit(PixelSize size, int num_frames, int rounded_frames, PixelRange range, int step,
              int max_tokens) {
  PixelSize target{nearest_multiple(size.width, step), nearest_multiple(size.height, step)};
  if (rounded_frames * target.area() > range.max) {
    target = shrink(size, num_frames, range.max, step);
  } else if (rounded_frames * target.area() < range.min) {
    target = enlarge(size, num_frames, range.min, step);
  }
  target = {std::max(target.width, step), std::max(target.height, step)};

  const int64_t cap = int64_t{max_tokens} * step * step;
  if (target.area() <= cap) return target;
  target = shrink(size, 1, cap, step);
  // A side that was raised to one token leaves less for the other.
  const int longest = max_tokens * step;
  return {std::min(target.width, longest), std::min(target.height, longest)};
}

}  // namespace

Layout pad_strip(Layout layout) {
  const PixelSize old = layout.canvas;
  layout.canvas = {std::max(old.width, ceil_div(old.height, kMaxAspectRatio)),
                   std::max(old.height, ceil_div(old.width, kMaxAspectRatio))};
  if (layout.orientation.flips_x) layout.left += layout.canvas.width - old.width;
  if (layout.orientation.flips_y) layout.top += layout.canvas.height - old.height;
  return layout;
}

PixelSize picture_target(PixelSize upright, const MediaSizes& sizes, const MediaOptions& options) {
  return fit(upright, 1, 1, asked_range(sizes.picture, options), sizes.token_side, sizes.max_group_tokens);
}

PixelSize video_target(PixelSize upright, int num_frames, const MediaSizes& sizes,
                       const MediaOptions& options) {
  if (const int shorter = std::min(upright.width, upright.height); shorter < sizes.token_side) {
    const double scale = static_cast<double>(sizes.token_side) / shorter;
    upright = {static_cast<int>(upright.width * scale), static_cast<int>(upright.height * scale)};
  }
  num_frames = std::max(num_frames, sizes.frames_per_group);
  PixelRange range = asked_range(sizes.video, options);
  if (options.min_frame_pixels) range.min = std::min(*options.min_frame_pixels * num_frames, range.max);
  const int64_t asked_tokens =
      options.max_frame_pixels.value_or(kMaxFramePixels) / sizes.token_side / sizes.token_side;
  return fit(upright, num_frames, nearest_multiple(num_frames, sizes.frames_per_group), range,
             sizes.token_side,
             static_cast<int>(std::clamp<int64_t>(asked_tokens, 1, sizes.max_group_tokens)));
}

}  // namespace qwick
