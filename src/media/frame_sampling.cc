#include "media/frame_sampling.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace qwick {
namespace {

constexpr double kDefaultFps = 2;
constexpr double kMinFps = 0.001;
constexpr double kMaxFps = 1000;
constexpr double kMinSampledFrames = 4;

double asked_fps(const MediaOptions& options) {
  const double fps = options.fps.value_or(kDefaultFps);
  if (!(fps >= kMinFps && fps <= kMaxFps)) {
    throw InvalidRequest("fps is {}, but must be from {} to {}", fps, kMinFps, kMaxFps);
  }
  return fps;
}

int count_to_take(int num_frames, double by_default, const MediaOptions& options) {
  if (options.num_frames.value_or(1) < 1) {
    throw InvalidRequest("num_frames is {}, but must be positive", *options.num_frames);
  }
  const double wanted = options.num_frames ? *options.num_frames : std::max(by_default, kMinSampledFrames);
  return static_cast<int>(std::min<double>(wanted, std::min(num_frames, kMaxSampledFrames)));
}

// Point `i` of `count` that lie evenly from 0 to `last`.
double spaced(double last, int i, int count) {
  if (i == 0) return 0;
  return i == count - 1 ? last : i * (last / (count - 1));
}

FrameSample sample_by_index(int num_frames, double rate, int count) {
  FrameSample sample;
  for (int i = 0; i < count; ++i) {
    sample.indices.push_back(static_cast<int>(std::nearbyint(spaced(num_frames - 1, i, count))));
    sample.seconds.push_back(sample.indices.back() / rate);
  }
  return sample;
}

// Takes the frame that is on show at each moment.
FrameSample sample_by_time(const std::vector<double>& starts, int count) {
  constexpr double kRounding = 1e-6;
  const bool takes_all = static_cast<size_t>(count) == starts.size();
  FrameSample sample;
  for (int i = 0; i < count; ++i) {
    const double time = takes_all ? starts[i] - starts[0] : spaced(starts.back() - starts[0], i, count);
    const auto after = std::upper_bound(starts.begin() + 1, starts.end(), starts[0] + time + kRounding);
    sample.indices.push_back(takes_all ? i : static_cast<int>(after - starts.begin()) - 1);
    sample.seconds.push_back(time);
  }
  return sample;
}

bool keeps_to_rate(const std::vector<double>& starts, double rate) {
  for (size_t i = 0; i < starts.size(); ++i) {
    if (std::abs((starts[i] - starts[0]) * rate - static_cast<double>(i)) > 0.5) return false;
  }
  return true;
}

}  // namespace

FrameSample sample_file(const std::vector<double>& starts, double rate, const MediaOptions& options) {
  if (options.fps && options.num_frames)
    throw InvalidRequest("a video takes fps or num_frames, but not both");
  const int num_frames = static_cast<int>(starts.size());
  const double fps = asked_fps(options);
  if (keeps_to_rate(starts, rate)) {
    return sample_by_index(num_frames, rate, count_to_take(num_frames, num_frames / rate * fps, options));
  }
  const double duration = (starts.back() - starts[0]) * num_frames / (num_frames - 1);
  return sample_by_time(starts, count_to_take(num_frames, duration * fps, options));
}

FrameSample sample_list(int num_frames, const MediaOptions& options) {
  return sample_by_index(num_frames, asked_fps(options), count_to_take(num_frames, num_frames, options));
}

void fill_last_group(FrameSample& sample, int frames_per_group) {
  while (sample.indices.size() % frames_per_group != 0) {
    sample.indices.push_back(sample.indices.back());
    sample.seconds.push_back(sample.seconds.back());
  }
}

std::vector<std::string> group_timestamps(const FrameSample& sample, int frames_per_group) {
  std::vector<std::string> timestamps;
  for (size_t first = 0; first < sample.seconds.size(); first += frames_per_group) {
    const double middle = (sample.seconds[first] + sample.seconds[first + frames_per_group - 1]) / 2;
    timestamps.push_back(fmt::format("<{:.1f} seconds>", middle));
  }
  return timestamps;
}

}  // namespace qwick
