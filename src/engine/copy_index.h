#pragma once

#include <span>
#include <vector>

#include "backend/step_plan.h"

namespace qwick {

// Finds an earlier place where a growing context's last tokens stood, in constant time for each token.
// Negative tokens are those of pictures, and are never to be guessed.
class CopyIndex {
 public:
  // `context` must start with the one that was given last.
  void extend(std::span<const TokenId> context);

  int size() const { return size_; }
  // How many of the last tokens are known to match; 0 for no match.
  int match_length() const { return match_length_; }
  // How many guesses may be drafts: at least one if there is a match.
  int num_guesses() const { return num_guesses_; }
  // What followed the match, `offset` tokens on. A match that runs into the end repeats.
  TokenId guess(std::span<const TokenId> context, int offset) const {
    return context[source_ + offset % (size_ - source_)];
  }

 private:
  int32_t& entry(std::span<const TokenId> gram);

  std::vector<int32_t> ends_;  // by a gram's hash, where the latest such gram ended; 0 for none
  int size_ = 0;
  int source_ = 0;  // just past the match
  int match_length_ = 0;
  int num_guesses_ = 0;
};

}  // namespace qwick
