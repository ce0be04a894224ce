#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace qwick {

constexpr size_t kMaxStopStrings = 64;
constexpr size_t kMaxStopStringBytes = 4096;

// Cuts a text that arrives in pieces at the first stop string to be completed, the longest among equals. The
// result does not depend on where the pieces end, and takes linear time. Copies share their tables.
class StopMatcher {
 public:
  // Empty strings are ignored. Too many or too long ones are an InvalidRequest.
  explicit StopMatcher(std::span<const std::string> stop_strings);

  // Returns the text that is now known to lie before any stop string; after a match, nothing more.
  std::string push(std::string_view piece);
  // At the end of the text: returns what was held back.
  std::string flush();

  // The stop string that was found, or null.
  const std::string* match() const { return match_; }

 private:
  struct Pattern {
    std::string text;
    std::vector<int> borders;  // [i]: the longest proper prefix of text[0, i] that also ends it

    int advance(int num_matched, char byte) const;
  };

  std::shared_ptr<const std::vector<Pattern>> patterns_;  // the longest first
  std::vector<int> num_matched_;                          // for each pattern
  std::string held_;
  const std::string* match_ = nullptr;
};

}  // namespace qwick
