#pragma once

#include <chrono>
#include <span>
#include <string_view>
#include <vector>

#include "media/descriptor.h"
#include "media/gate.h"
#include "media/layout.h"

namespace qwick {

// What ffprobe finds in a file's first video stream. Frames are counted, since a header may overstate them.
struct VideoFacts {
  Layout layout;
  double rate = 24;            // frames a second, as stated
  std::vector<double> starts;  // of the frames in seconds, in order
  bool has_times = true;       // if not, `starts` are made from the rate
  int library_version = 0;     // the major one of libavformat
};

// A video, kept in a nameless temporary file, so that it is still the one that was hashed when it is decoded.
// Throws InvalidRequest if it is bad, or if ffmpeg is missing.
class Video {
 public:
  explicit Video(std::chrono::milliseconds time_limit);

  void append(std::string_view bytes);
  // Once all is appended.
  void probe(MediaGates& gates, const std::stop_token& stop);
  size_t file_bytes() const { return file_bytes_; }
  const VideoFacts& facts() const { return facts_; }

  // `indices` never fall. `out` is [indices, height, width, RGB].
  void decode(const std::vector<int>& indices, PixelSize target, std::span<uint8_t> out, MediaGates& gates,
              const std::stop_token& stop) const;

 private:
  Descriptor file_;
  size_t file_bytes_ = 0;
  std::chrono::milliseconds time_limit_;
  VideoFacts facts_;
};

}  // namespace qwick
