#pragma once

#include <memory>
#include <optional>

#include "cli/model_options.h"
#include "server/served_model.h"

namespace qwick {

// A model that has been found, loaded and set running.
class LoadedModel {
 public:
  explicit LoadedModel(const ModelOptions& options);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;

  const Checkpoint& checkpoint() const { return checkpoint_; }
  // The engine's thread uses it whenever a request is running.
  Backend& backend() { return *backend_; }
  Engine& engine() { return *engine_; }
  const ServedModel& served() const { return served_; }
  bool can_see() const { return engine_->plan().max_picture_tokens > 0; }
  bool is_tiny() const { return name_ == kTinyModel; }

 private:
  Vocabulary load_vocabulary();
  void choose_attachments(const ModelOptions& options);
  void choose_sampling(const std::string& overrides);

  std::unique_ptr<Backend> backend_;
  std::string name_;
  Checkpoint checkpoint_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  std::unique_ptr<Engine> engine_;
  ServedModel served_;
};

}  // namespace qwick
