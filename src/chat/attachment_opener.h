#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "chat/conversation.h"

namespace qwick {

class RecentMedia;

// What a request may bring of one medium.
struct MediumRules {
  int max_count = 999;  // in one prompt, which has the newest
  MediaOptions defaults;
};

struct AttachmentRules {
  MediaAccess access;
  MediumRules images;
  MediumRules videos;
};

// Those of `options` that are set, and else those of `defaults`.
MediaOptions with_defaults(MediaOptions options, const MediaOptions& defaults);

// Decides what the model sees of each attachment. Any thread may use it.
//
// One that cannot be shown is refused while it is new. Further back it becomes a note to the model, such as
// "[image omitted]", as clients send their whole history and a refusal would repeat on every later turn.
class AttachmentOpener {
 public:
  // For a model that cannot see. `reason` completes "it cannot see, since ...".
  explicit AttachmentOpener(std::string reason);
  AttachmentOpener(const AttachmentRules& rules, const MediaSizes& sizes);

  // Whether `open` may wait for another host, a disk or ffmpeg.
  bool may_wait(const Conversation& conversation) const;

  // Leaves only attachments that have their media. It reads files and headers, but decodes nothing. Throws
  // InvalidRequest.
  void open(Conversation& conversation, const std::stop_token& stop = {}) const;

 private:
  struct Task;
  class DecodingFaults;

  const MediumRules& rules_of(Medium medium) const { return medium == Medium::kImage ? images_ : videos_; }
  std::string why_unseen(Medium medium) const;
  std::vector<Task> screen(Conversation& conversation) const;
  void recall(const Conversation& conversation, std::span<Task> tasks) const;
  void run(Task& task, const Conversation& conversation, MediaRequest& request) const;
  Media load(const Attachment& attachment, MediaRequest& request) const;

  std::string why_blind_;
  MediumRules images_;
  MediumRules videos_;
  std::shared_ptr<const MediaLoader> loader_;  // null if it cannot see
  std::shared_ptr<DecodingFaults> faults_;
  std::shared_ptr<RecentMedia> recent_;
};

}  // namespace qwick
