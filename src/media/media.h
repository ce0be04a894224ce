#pragma once

// From a reference to a picture or a video, to resized frames. Opening reads the file and its header, which
// settle the tokens and the digest. Decoding comes later, and only for what no cache holds.
//
// Both block, and both throw InvalidRequest for a bad reference, a bad file or a requested stop.

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "media/media_settings.h"

namespace qwick {

// A picture is one group of one frame. A video is a series of groups, each of MediaSizes::frames_per_group.
struct Media {
  int width = 0;  // of each frame, after resizing
  int height = 0;
  int rows = 0;  // of each group's tokens
  int columns = 0;
  int num_frames = 1;
  std::vector<std::string>
      timestamps;  // the text before each group, such as "<0.2 seconds>"; none for a picture
  std::array<uint8_t, 32> digest{};  // of the file's bytes, and of all else that decides the pixels
  size_t file_bytes = 0;             // that it holds, in memory or in a temporary file

  // Fills `pixels`: [num_frames, height, width, RGB]. Any thread may call it, any number of times.
  std::function<void(std::span<uint8_t> pixels, const std::stop_token& stop)> decode;

  int num_groups() const { return timestamps.empty() ? 1 : static_cast<int>(timestamps.size()); }
  size_t frame_bytes() const { return size_t{3} * width * height; }
};

// What the media of one request share.
struct MediaRequest {
  std::stop_token stop;
  std::atomic<size_t> picture_bytes = 0;  // read so far
  std::atomic<size_t> video_bytes = 0;
};

class Hasher;
class OpenedPicture;
class Sources;
struct MediaGates;

// Any thread may use it. A reference is a data URL, an http(s) URL, a file URL or a file's path.
class MediaLoader {
 public:
  // Throws Error if the allowed folder is none, or an allowed domain is no host's name.
  // One file is decoded on up to `num_threads`: by default half the cores, which leaves the rest to replies.
  MediaLoader(const MediaAccess& access, const MediaSizes& sizes, int num_threads = 0);

  Media open_picture(std::string_view reference, const MediaOptions& options, MediaRequest& request) const;
  // Also takes a list of frames in one URL: "data:video/jpeg;base64,FIRST,SECOND".
  Media open_video(std::string_view reference, const MediaOptions& options, MediaRequest& request) const;
  // A video given as pictures. Each is brought to the size of the first.
  Media open_frames(std::span<const std::string_view> references, const MediaOptions& options,
                    MediaRequest& request) const;

 private:
  // Adds the file's digest to `hasher`.
  std::shared_ptr<const OpenedPicture> read_picture(std::string_view reference, MediaRequest& request,
                                                    Hasher& hasher) const;

  MediaTimeouts timeouts_;
  MediaSizes sizes_;
  std::shared_ptr<const Sources> sources_;
  std::shared_ptr<MediaGates> gates_;
};

}  // namespace qwick
