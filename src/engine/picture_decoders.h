#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "engine/picture.h"

namespace qwick {

// Threads that decode pictures. A request has one of them at most, so a slow video holds up no other request.
class PictureDecoders {
 public:
  // `on_decoded` is called on one of the threads after each picture, whatever came of it.
  explicit PictureDecoders(std::function<void()> on_decoded);

  void add(std::shared_ptr<Picture> picture);

 private:
  struct Task {
    std::shared_ptr<Picture> picture;
    const PicturedPrompt* source = nullptr;
  };

  void serve(const std::stop_token& stop);

  std::function<void()> on_decoded_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::list<Task> tasks_;
  std::vector<const PicturedPrompt*> busy_sources_;
  std::vector<std::jthread> threads_;
};

}  // namespace qwick
