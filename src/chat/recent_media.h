#pragma once

#include <list>
#include <map>
#include <mutex>
#include <optional>

#include "media/media.h"

namespace qwick {

// Opened files, kept for the later turns of their conversations. The longest unused go first. Any thread may
// use it.
class RecentMedia {
 public:
  using Key = decltype(Media::digest);

  RecentMedia(size_t max_bytes, size_t max_count) : max_bytes_(max_bytes), max_count_(max_count) {}

  // `num_messages` is the length of the conversation that brought it.
  void keep(const Key& key, const Media& media, size_t num_messages);
  // Only for a conversation that has grown since. One that is sent again as it was may be watching a file.
  std::optional<Media> find(const Key& key, size_t num_messages);

 private:
  struct Entry {
    Key key;
    Media media;
    size_t num_messages = 0;
  };

  void drop(std::list<Entry>::iterator entry);

  size_t max_bytes_;
  size_t max_count_;
  std::mutex mutex_;
  std::list<Entry> entries_;
  std::map<Key, std::list<Entry>::iterator> places_;
  size_t num_bytes_ = 0;
};

}  // namespace qwick
