#include "engine/picture_store.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace qwick {
namespace {

// Far more than a window holds of the smallest pictures that models are given.
constexpr size_t kMostRecentNumbers = size_t{1} << 16;

TokenId negative(uint32_t bits) { return static_cast<TokenId>(bits | 1U << 31); }

size_t bytes_of(const Picture& picture) {
  return picture.state == Picture::kReady ? picture.embeddings.size() * sizeof(uint16_t)
                                          : unready_bytes(picture.span.num_tokens(), picture.width);
}

}  // namespace

PictureStore::PictureStore(size_t max_bytes, int width, DecodePicture decode)
    : max_bytes_(max_bytes), width_(width), decode_(std::move(decode)) {}

// A key is too short for a digest, so a picture's first is a serial number, and two pictures part at once.
// The others tell them apart even when the numbers have come round.
std::shared_ptr<PicturedPrompt> PictureStore::read(const Request& request) {
  if (request.media.empty()) return nullptr;
  auto prompt = std::make_shared<PicturedPrompt>(PicturedPrompt{request.prompt, {0}});
  for (const MediaSpan& span : request.media) {
    uint32_t bits = 0;
    std::memcpy(&bits, span.digest.data(), sizeof(bits));
    std::fill_n(&prompt->keys[span.position], span.num_tokens(), negative(bits));
    prompt->keys[span.position] = number_of(name_of(span));
    prompt->text_shifts.push_back(prompt->text_shifts.back() + std::max(span.rows, span.columns) -
                                  span.num_tokens());
  }
  return prompt;
}

TokenId PictureStore::number_of(const PictureName& name) {
  if (const auto recent = recent_numbers_.find(name); recent != recent_numbers_.end()) return recent->second;
  const auto older = older_numbers_.find(name);
  const TokenId number = older != older_numbers_.end() ? older->second : negative(next_number_++);
  if (recent_numbers_.size() == kMostRecentNumbers) older_numbers_ = std::exchange(recent_numbers_, {});
  return recent_numbers_[name] = number;
}

std::shared_ptr<Picture> PictureStore::hold(const MediaSpan& span,
                                            const std::shared_ptr<PicturedPrompt>& source,
                                            bool is_needed_first) {
  const auto found = pictures_.find(name_of(span));
  // One request's failure says nothing of another's span.
  const bool is_known = found != pictures_.end() && found->second->state != Picture::kFailed;
  std::shared_ptr<Picture> picture = is_known ? found->second : nullptr;
  if (!is_known || picture->num_holders == 0) {
    const size_t bytes = is_known ? bytes_of(*picture) : unready_bytes(span.num_tokens(), width_);
    if (held_bytes_ + bytes > max_bytes_ / (is_needed_first ? 1 : 2)) return nullptr;
    held_bytes_ += bytes;
    if (is_known) {
      idle_.erase(picture->place);
      idle_bytes_ -= bytes;
    }
  }
  if (!is_known) {
    evict_idle();
    picture = pictures_[name_of(span)] = std::make_shared<Picture>();
    picture->span = span;
    picture->width = width_;
    picture->source = source;
    picture->place = unready_.insert(unready_.end(), picture);
    decode_(picture);
  }
  ++picture->num_holders;
  return picture;
}

void PictureStore::release(Picture& picture) {
  if (--picture.num_holders > 0) return;
  held_bytes_ -= bytes_of(picture);
  const auto found = pictures_.find(name_of(picture.span));
  if (picture.state == Picture::kReady) {
    picture.place = idle_.insert(idle_.end(), found->second);
    idle_bytes_ += bytes_of(picture);
    return;
  }
  picture.stop.request_stop();
  if (found != pictures_.end() && found->second.get() == &picture) pictures_.erase(found);
  unready_.erase(picture.place);
}

std::vector<std::shared_ptr<Picture>> PictureStore::next_batch(int most_tokens) const {
  std::vector<std::shared_ptr<Picture>> batch;
  for (const auto& picture : unready_) {
    if (picture->state != Picture::kDecoded) continue;
    const MediaSpan& first = batch.empty() ? picture->span : batch.front()->span;
    if (picture->span.rows == first.rows && picture->span.columns == first.columns) batch.push_back(picture);
    if ((std::ssize(batch) + 1) * first.num_tokens() > most_tokens) break;
  }
  return batch;
}

void PictureStore::finish(Picture& picture) {
  if (picture.num_holders == 0) return;
  held_bytes_ -= bytes_of(picture);
  picture.state = Picture::kReady;
  held_bytes_ += bytes_of(picture);
  ++std::exchange(picture.source, {})->num_encoded;
  picture.span.decode = {};
  picture.pixels = {};
  unready_.erase(picture.place);
}

void PictureStore::evict_idle() {
  for (; num_bytes() > max_bytes_; idle_.pop_front()) {
    idle_bytes_ -= bytes_of(*idle_.front());
    pictures_.erase(name_of(idle_.front()->span));
  }
}

}  // namespace qwick
