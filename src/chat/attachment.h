#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "media/media.h"

namespace qwick {

// A model can see the first two at most.
enum class Medium { kImage, kVideo, kAudio, kFile, kDocument };

// As the APIs spell them, in that order.
constexpr std::array<std::string_view, 5> kMediumNames = {"image", "video", "audio", "file", "document"};

constexpr std::string_view name_of(Medium medium) { return kMediumNames[static_cast<size_t>(medium)]; }

// A part of a message that is not text.
struct Attachment {
  Medium medium = Medium::kImage;
  size_t offset = 0;  // how many bytes of the message's text lie before it
  std::string label;  // what errors call it, such as "messages[2].content[0]"

  // Until it is opened: its URL or path, or one for each frame. None if the request gave none.
  std::vector<std::string> references;
  bool is_frame_list = false;
  MediaOptions options;

  std::optional<Media> media;  // once it is opened
};

class BadAttachment : public InvalidRequest {
 public:
  BadAttachment(std::string label, std::string_view problem)
      : InvalidRequest("'{}' {}", label, problem), label_(std::move(label)) {}

  const std::string& label() const { return label_; }

 private:
  std::string label_;
};

}  // namespace qwick
