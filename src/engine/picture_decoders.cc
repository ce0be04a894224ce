#include "engine/picture_decoders.h"

#include <algorithm>

namespace qwick {
namespace {

// A photo takes about as long to decode as a large GPU takes to encode it, and a video many times that.
constexpr int kNumThreads = 8;

}  // namespace

PictureDecoders::PictureDecoders(std::function<void()> on_decoded) : on_decoded_(std::move(on_decoded)) {
  for (int i = 0; i < kNumThreads; ++i) {
    threads_.emplace_back([this](const std::stop_token& stop) { serve(stop); });
  }
}

void PictureDecoders::add(std::shared_ptr<Picture> picture) {
  const PicturedPrompt* source = picture->source.get();
  const std::lock_guard lock(mutex_);
  tasks_.push_back({std::move(picture), source});
  changed_.notify_one();
}

void PictureDecoders::serve(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  auto next = tasks_.end();
  const auto finds_next = [&] {
    next = std::ranges::find_if(
        tasks_, [&](const Task& task) { return std::ranges::count(busy_sources_, task.source) == 0; });
    return next != tasks_.end();
  };
  while (changed_.wait(lock, stop, finds_next)) {
    Task task = std::move(*next);
    tasks_.erase(next);
    busy_sources_.push_back(task.source);
    lock.unlock();
    task.picture->decode();
    task.picture.reset();
    on_decoded_();
    lock.lock();
    std::erase(busy_sources_, task.source);
    changed_.notify_one();
  }
}

}  // namespace qwick
