#include "chat/media_tokens.h"

#include <algorithm>
#include <mutex>

namespace qwick {
namespace {

constexpr std::string_view kImagePad = "<|image_pad|>";
constexpr std::string_view kVideoPad = "<|video_pad|>";
constexpr std::string_view kVideo = "<|vision_start|><|video_pad|><|vision_end|>";

const Media& media_of(const Attachment& attachment) {
  if (!attachment.media) throw Error("{} was never opened", attachment.label);
  return *attachment.media;
}

[[noreturn]] void refuse(const Attachment& attachment) {
  throw BadAttachment(
      attachment.label,
      fmt::format("is of type {}, but the model's chat template does not show it to the model",
                  name_of(attachment.medium)));
}

// A video is decoded whole, but the engine asks for its groups one by one, and only for those that no cache
// holds. So the frames are kept from the first request until the last group has been taken.
class SharedFrames {
 public:
  explicit SharedFrames(Media media) : media_(std::move(media)) {}

  MediaPixels take(int group, const std::stop_token& stop) {
    const size_t num_bytes = media_.num_frames * media_.frame_bytes();
    const std::lock_guard lock(mutex_);
    std::shared_ptr<uint8_t[]> frames = in_use_.lock();
    if (frames == nullptr) {
      frames = std::make_unique_for_overwrite<uint8_t[]>(num_bytes);
      media_.decode({frames.get(), num_bytes}, stop);
      in_use_ = kept_ = frames;
    }
    if (group + 1 == media_.num_groups()) kept_ = nullptr;
    const size_t group_bytes = num_bytes / media_.num_groups();
    return {{frames.get() + group * group_bytes, group_bytes}, frames};
  }

 private:
  const Media media_;
  std::mutex mutex_;
  std::shared_ptr<uint8_t[]> kept_;
  std::weak_ptr<uint8_t[]> in_use_;
};

MediaSpan make_span(const Media& media, const std::shared_ptr<SharedFrames>& frames, int group,
                    int position) {
  MediaSpan span{position, media.rows, media.columns, media.digest,
                 [frames, group](const std::stop_token& stop) { return frames->take(group, stop); }};
  // The groups of a video differ in four bytes, and the other 28 still tell it from every other video.
  for (int i = 0; i < 4; ++i) span.digest[i] ^= static_cast<uint8_t>(group >> (8 * i));
  return span;
}

}  // namespace

std::vector<const Attachment*> list_attachments(std::span<const Message> messages) {
  std::vector<const Attachment*> attachments;
  for (const Message& message : messages) {
    for (const Attachment& attachment : message.attachments) attachments.push_back(&attachment);
  }
  return attachments;
}

MarkedText spell_out_videos(MarkedText text, std::span<const Attachment* const> attachments) {
  MarkedText result;
  size_t copied = 0;
  for (const Attachment* attachment : attachments) {
    if (attachment->medium != Medium::kVideo) continue;
    size_t start = text.str().find(kVideo, copied);
    while (start != std::string::npos && text.has_mark(start, start + kVideo.size()))
      start = text.str().find(kVideo, start + 1);
    if (start == std::string::npos) refuse(*attachment);
    result.append(text, copied, start);
    for (const std::string& timestamp : media_of(*attachment).timestamps) {
      result.append(timestamp, /*is_from_request=*/false);
      result.append(kVideo, /*is_from_request=*/false);
    }
    copied = start + kVideo.size();
  }
  if (copied == 0) return text;
  result.append(text, copied, text.size());
  return result;
}

void expand_pads(Prompt& prompt, std::span<const Attachment* const> attachments, const Tokenizer& tokenizer) {
  if (attachments.empty()) return;
  const std::optional<TokenId> image_pad = tokenizer.find_added_token(kImagePad);
  const std::optional<TokenId> video_pad = tokenizer.find_added_token(kVideoPad);
  const auto is_pad = [&](TokenId token) { return token == image_pad || token == video_pad; };
  const std::vector<TokenId> written = std::exchange(prompt.tokens, {});
  std::vector<int> pad_positions;  // in `written`
  auto next = written.begin();
  for (const Attachment* attachment : attachments) {
    const Media& media = media_of(*attachment);
    const auto frames = std::make_shared<SharedFrames>(media);
    for (int group = 0; group < media.num_groups(); ++group) {
      const auto pad = std::find_if(next, written.end(), is_pad);
      if (pad == written.end() || *pad != (attachment->medium == Medium::kImage ? image_pad : video_pad))
        refuse(*attachment);
      prompt.tokens.insert(prompt.tokens.end(), next, pad);
      prompt.media.push_back(make_span(media, frames, group, static_cast<int>(prompt.tokens.size())));
      prompt.tokens.resize(prompt.media.back().end(), *pad);
      pad_positions.push_back(static_cast<int>(pad - written.begin()));
      next = pad + 1;
    }
  }
  if (std::any_of(next, written.end(), is_pad)) refuse(*attachments.back());
  prompt.tokens.insert(prompt.tokens.end(), next, written.end());

  for (PromptBoundary& boundary : prompt.boundaries) {
    const auto num_before =
        std::ranges::lower_bound(pad_positions, boundary.position) - pad_positions.begin();
    if (num_before > 0)
      boundary.position += prompt.media[num_before - 1].end() - pad_positions[num_before - 1] - 1;
  }
}

}  // namespace qwick
