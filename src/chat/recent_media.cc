#include "chat/recent_media.h"

namespace qwick {

void RecentMedia::keep(const Key& key, const Media& media, size_t num_messages) {
  const std::lock_guard lock(mutex_);
  if (const auto found = places_.find(key); found != places_.end()) drop(found->second);
  if (media.file_bytes > max_bytes_) return;
  places_[key] = entries_.insert(entries_.end(), {key, media, num_messages});
  num_bytes_ += media.file_bytes;
  while (num_bytes_ > max_bytes_ || entries_.size() > max_count_) drop(entries_.begin());
}

std::optional<Media> RecentMedia::find(const Key& key, size_t num_messages) {
  const std::lock_guard lock(mutex_);
  const auto found = places_.find(key);
  if (found == places_.end() || found->second->num_messages >= num_messages) return std::nullopt;
  entries_.splice(entries_.end(), entries_, found->second);
  return found->second->media;
}

void RecentMedia::drop(std::list<Entry>::iterator entry) {
  num_bytes_ -= entry->media.file_bytes;
  places_.erase(entry->key);
  entries_.erase(entry);
}

}  // namespace qwick
