#pragma once

// Which of a video's frames the model sees, and the times that it is told.

#include <string>
#include <vector>

#include "media/media_settings.h"

namespace qwick {

struct FrameSample {
  std::vector<int> indices;  // rising, though a frame that is shown for long may repeat
  std::vector<double> seconds;
};

// These throw InvalidRequest for options out of range.

// `starts` are the seconds at which frames appear, in order, and `rate` is the one that the file states.
// Frames that keep to it are sampled as transformers does. Others are sampled evenly in time.
FrameSample sample_file(const std::vector<double>& starts, double rate, const MediaOptions& options);
// All of them, unless that is more than the options or the limit allow.
FrameSample sample_list(int num_frames, const MediaOptions& options);

// Repeats the last frame until the last group is full.
void fill_last_group(FrameSample& sample, int frames_per_group);
std::vector<std::string> group_timestamps(const FrameSample& sample, int frames_per_group);

}  // namespace qwick
