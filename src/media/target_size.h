#pragma once

// The size at which the model sees a frame. It is that of transformers wherever that gives one within the cap
// on tokens.

#include "media/layout.h"
#include "media/media_settings.h"

namespace qwick {

// Widens the canvas of a strip beyond 200:1, to the right of it or below it.
Layout pad_strip(Layout layout);

PixelSize picture_target(PixelSize upright, const MediaSizes& sizes, const MediaOptions& options);

// `num_frames` are those sampled, before the last group is filled.
PixelSize video_target(PixelSize upright, int num_frames, const MediaSizes& sizes,
                       const MediaOptions& options);

}  // namespace qwick
