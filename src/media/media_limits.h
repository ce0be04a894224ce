#pragma once

// What a picture or a video may bring or take. docs/media.md lists these.

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace qwick {

constexpr size_t kMaxPictureBytes = 64'000'000;
constexpr size_t kMaxVideoBytes = 2'000'000'000;
// Of all the files that one request names. Pictures are held in memory, and videos in temporary files.
constexpr size_t kMaxRequestPictureBytes = 512'000'000;
constexpr size_t kMaxRequestVideoBytes = 4'000'000'000;

constexpr int64_t kMaxPictureSide = 65'535;
constexpr int64_t kMaxPicturePixels = 210'000'000;  // the largest phone cameras take 200 million
constexpr int64_t kMaxFramePixels = 40'000'000;     // 8K video has 35 million
constexpr size_t kMaxVideoFrames = 2'000'000;       // in the file, before sampling
constexpr size_t kMaxListedFrames = 10'000;
constexpr int kMaxSampledFrames = 768;
constexpr int kMaxJpegScans = 100;  // progressive files have about ten, and each is a pass over all pixels
// Pictures wait their turn once those being decoded may take this much. A larger one is decoded alone.
constexpr size_t kDecodingBytes = 2'000'000'000;
constexpr size_t kFfmpegBytes = 4'000'000'000;  // for each run
constexpr size_t kMaxFfmpegRuns = 4;

constexpr size_t kMaxReferenceBytes = 32'768;  // of any but a data URL
constexpr int kMaxRedirects = 10;

struct MediaTimeouts {
  std::chrono::milliseconds silence = std::chrono::seconds(10);  // of the host in a URL
  std::chrono::milliseconds picture_download = std::chrono::seconds(30);
  std::chrono::milliseconds video_download = std::chrono::seconds(120);
  std::chrono::milliseconds ffmpeg = std::chrono::seconds(600);  // for each run
};

}  // namespace qwick
