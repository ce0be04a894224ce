#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "media/media_limits.h"

namespace qwick {

// Where media may come from, besides data URLs.
struct MediaAccess {
  // Host names or addresses. With none, a URL may name any public address. With some, it may name only
  // those, public or not.
  std::vector<std::string> allowed_domains;
  std::filesystem::path allowed_folder;  // empty to refuse every file
  MediaTimeouts timeouts;
};

struct PixelRange {
  int64_t min = 0;
  int64_t max = 0;
};

// How the model wants its frames. The defaults are those of Qwen3.5.
struct MediaSizes {
  int token_side = 32;  // in pixels
  int frames_per_group = 2;
  PixelRange picture = {65'536, 16'777'216};
  PixelRange video = {4'096, 25'165'824};  // of all frames together
  int max_group_tokens = 16'384;           // of a picture, or of a group of frames; never exceeded
};

// What a request may ask for.
struct MediaOptions {
  std::optional<int64_t> min_pixels;  // these replace the model's, but cannot raise its maximum
  std::optional<int64_t> max_pixels;
  std::optional<double> fps;  // frames to take from each second of a video, or the rate of a list; 2 if unset
  std::optional<int> num_frames;            // to take in all; for a video file, this or `fps`
  std::optional<int64_t> min_frame_pixels;  // of each of a video's frames, where those above are of them all
  std::optional<int64_t> max_frame_pixels;
};

}  // namespace qwick
