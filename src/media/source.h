#pragma once

// From a reference to the bytes that it names. All that is here throws InvalidRequest.

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <stop_token>
#include <string>
#include <string_view>
#include <vector>

#include "media/hasher.h"
#include "media/media_settings.h"

namespace qwick {

// Takes in one file as it arrives: holds it to the limits, hashes it, and passes it on.
struct Intake {
  // Refuses at once a file that is said to be too large.
  void expect(size_t bytes) const;
  void append(std::string_view bytes);

  std::string_view kind;  // "picture" or "video"
  size_t max_bytes;
  size_t max_request_bytes;
  std::atomic<size_t>& request_bytes;
  std::chrono::milliseconds download_time;
  std::stop_token stop;
  std::function<void(std::string_view)> write;

  size_t num_bytes = 0;
  Hasher hasher;
};

class Sources {
 public:
  explicit Sources(const MediaAccess& access);

  // Returns the digest of the bytes.
  Digest read(std::string_view reference, Intake intake) const;

 private:
  void read_file(const std::filesystem::path& path, Intake& intake) const;

  std::vector<std::string> allowed_hosts_;
  std::filesystem::path folder_;       // as it was named; empty if files are refused
  std::filesystem::path real_folder_;  // with its links followed
  std::chrono::milliseconds silence_;
};

// Makes a data URL for each frame of "data:video/jpeg;base64,FIRST,SECOND". Any other reference gives none.
std::vector<std::string> split_frame_list(std::string_view reference);

}  // namespace qwick
