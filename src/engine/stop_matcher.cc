#include "engine/stop_matcher.h"

#include <algorithm>

#include "base/error.h"

namespace qwick {

// One step of Knuth, Morris and Pratt's search.
int StopMatcher::Pattern::advance(int num_matched, char byte) const {
  while (num_matched > 0 && text[num_matched] != byte) num_matched = borders[num_matched - 1];
  return text[num_matched] == byte ? num_matched + 1 : 0;
}

StopMatcher::StopMatcher(std::span<const std::string> stop_strings) {
  if (stop_strings.size() > kMaxStopStrings) {
    throw InvalidRequest("stop may hold {} strings at most, but holds {}.", kMaxStopStrings,
                         stop_strings.size());
  }
  std::vector<Pattern> patterns;
  for (const std::string& text : stop_strings) {
    if (text.size() > kMaxStopStringBytes) {
      throw InvalidRequest("A string in stop may have {} bytes at most, but one has {}.", kMaxStopStringBytes,
                           text.size());
    }
    if (text.empty()) continue;
    Pattern pattern{text, std::vector<int>(text.size())};
    for (size_t i = 1; i < text.size(); ++i) {
      pattern.borders[i] = pattern.advance(pattern.borders[i - 1], text[i]);
    }
    patterns.push_back(std::move(pattern));
  }
  std::ranges::sort(patterns, std::greater(), [](const Pattern& pattern) { return pattern.text.size(); });
  num_matched_.resize(patterns.size());
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

std::string StopMatcher::push(std::string_view piece) {
  if (match_ != nullptr) return {};
  if (patterns_->empty()) return std::string(piece);
  for (const char byte : piece) {
    held_ += byte;
    for (size_t i = 0; i < patterns_->size(); ++i) {
      const Pattern& pattern = (*patterns_)[i];
      num_matched_[i] = pattern.advance(num_matched_[i], byte);
      if (num_matched_[i] == std::ssize(pattern.text)) {
        match_ = &pattern.text;
        held_.resize(held_.size() - pattern.text.size());
        return flush();
      }
    }
  }
  std::string released = held_.substr(0, held_.size() - std::ranges::max(num_matched_));
  held_.erase(0, released.size());
  return released;
}

std::string StopMatcher::flush() {
  std::ranges::fill(num_matched_, 0);
  return std::exchange(held_, {});
}

}  // namespace qwick
