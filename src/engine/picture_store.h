#pragma once

#include <map>

#include "engine/picture.h"

namespace qwick {

// Holds the pictures that running sequences are about to need, and in the rest of its bytes the embeddings
// that were used last. It is bookkeeping on the engine's thread: others decode and encode.
class PictureStore {
 public:
  // `max_bytes` must be at least the unready_bytes of the largest picture.
  PictureStore(size_t max_bytes, int width, DecodePicture decode);

  // Null for a request with no pictures.
  std::shared_ptr<PicturedPrompt> read(const Request& request);

  // Finds a picture, or begins to make it from `span`. Returns null if there is no room for now. One that is
  // not needed first gets only half of the room.
  std::shared_ptr<Picture> hold(const MediaSpan& span, const std::shared_ptr<PicturedPrompt>& source,
                                bool is_needed_first);
  // A picture that is not ready is abandoned once nobody holds it.
  void release(Picture& picture);

  // The oldest decoded picture, and as many more of its size as keep within `most_tokens`.
  std::vector<std::shared_ptr<Picture>> next_batch(int most_tokens) const;
  // For one of those whose embeddings have been written.
  void finish(Picture& picture);

  bool has_unready() const { return !unready_.empty(); }
  size_t held_bytes() const { return held_bytes_; }
  size_t num_bytes() const { return held_bytes_ + idle_bytes_; }

 private:
  TokenId number_of(const PictureName& name);
  void evict_idle();

  size_t max_bytes_;
  int width_;
  DecodePicture decode_;

  // When the first is full it replaces the second. A picture that both have forgotten gets a new number.
  std::map<PictureName, TokenId> recent_numbers_;
  std::map<PictureName, TokenId> older_numbers_;
  uint32_t next_number_ = 0;

  std::map<PictureName, std::shared_ptr<Picture>> pictures_;
  std::list<std::shared_ptr<Picture>> unready_;  // all held, the oldest first
  std::list<std::shared_ptr<Picture>> idle_;     // ready and not held, the longest unused first
  size_t held_bytes_ = 0;
  size_t idle_bytes_ = 0;
};

}  // namespace qwick
