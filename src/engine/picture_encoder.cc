#include "engine/picture_encoder.h"

#include <algorithm>

namespace qwick {
namespace {

// Small pictures of one size, such as a video's, are encoded together until they fill a large GPU.
constexpr int kMostBatchTokens = 2048;

}  // namespace

PictureEncoder::PictureEncoder(Backend& backend, const VisionModel& model, int max_tokens, Clock clock,
                               const std::function<void(size_t)>& on_progress)
    : tower_(backend, model, on_progress), encoder_(backend, tower_, max_tokens), clock_(std::move(clock)) {}

bool PictureEncoder::finds_work(const PictureStore& store) {
  if (std::ranges::any_of(batch_, [](const auto& picture) { return picture->num_holders > 0; })) return true;
  encoder_.abandon();
  batch_ = store.next_batch(std::min(kMostBatchTokens, encoder_.max_tokens()));
  if (batch_.empty()) return false;
  std::vector<GroupPixels> groups(batch_.size());
  std::ranges::transform(batch_, groups.begin(), [](const auto& picture) { return picture->pixels.frames; });
  Picture& first = *batch_.front();
  if (batch_.size() > 1) batch_embeddings_.resize(batch_.size() * first.embeddings.size());
  encoder_.start(first.span.rows, first.span.columns, std::move(groups),
                 batch_.size() > 1 ? batch_embeddings_ : first.embeddings);
  return true;
}

// Half a slice at once, since the tower's stages differ in their rates.
void PictureEncoder::work(PictureStore& store, double seconds) {
  double now = clock_();
  for (const double last_start = now + 0.6 * seconds; now <= last_start && finds_work(store);) {
    const double budget = operations_per_second_ * seconds / 2;
    const bool is_done = encoder_.work(budget);
    encoder_.wait();
    if (is_done) finish_batch(store);
    const double start = std::exchange(now, clock_());
    if (!is_done && now > start) operations_per_second_ = std::max(budget / (now - start), 1.0);
  }
}

void PictureEncoder::finish_batch(PictureStore& store) {
  for (size_t i = 0; i < batch_.size(); ++i) {
    std::vector<uint16_t>& own = batch_[i]->embeddings;
    if (batch_.size() > 1) std::copy_n(&batch_embeddings_[i * own.size()], own.size(), own.begin());
    store.finish(*batch_[i]);
  }
  batch_.clear();
}

}  // namespace qwick
