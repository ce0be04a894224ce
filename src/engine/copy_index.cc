#include "engine/copy_index.h"

#include <algorithm>
#include <bit>

namespace qwick {
namespace {

// The latest place of a short gram is often not the best one, so long ones are indexed too.
constexpr int kShortGram = 3;
constexpr int kLongGram = 8;
constexpr int kMostComparedTokens = 32;
// A gram that another has displaced only delays a match by a token.
constexpr size_t kFewestEntries = 4096;

}  // namespace

void CopyIndex::extend(std::span<const TokenId> context) {
  const int size = static_cast<int>(context.size());
  const bool goes_on = match_length_ > 0 && size == size_ + 1 && context[source_] == context.back();
  match_length_ = goes_on ? match_length_ + 1 : 0;
  ++source_;

  if (ends_.size() < 4 * context.size()) {
    ends_.assign(std::bit_ceil(std::max(5 * context.size(), kFewestEntries)), 0);
    size_ = 0;
  }
  for (const int gram : {kLongGram, kShortGram}) {
    for (int end = std::max(size_, gram); end < size; ++end) entry(context.subspan(end - gram, gram)) = end;
  }
  size_ = size;

  for (const int gram : {kLongGram, kShortGram}) {
    if (match_length_ >= kLongGram || size < gram) continue;
    const int end = entry(context.last(gram));
    int length = 0;
    while (length < std::min(end, kMostComparedTokens) &&
           context[end - 1 - length] == context[size - 1 - length]) {
      ++length;
    }
    if (length >= kShortGram && length > match_length_) {
      source_ = end;
      match_length_ = length;
    }
  }
  num_guesses_ = 0;
  while (match_length_ > 0 && num_guesses_ < kMaxDrafts && guess(context, num_guesses_) >= 0) ++num_guesses_;
  if (num_guesses_ == 0) match_length_ = 0;
}

int32_t& CopyIndex::entry(std::span<const TokenId> gram) {
  uint64_t hash = 0;
  for (const TokenId token : gram) hash = std::rotl(hash, 19) + token;
  return ends_[random_bits(hash, gram.size()) & (ends_.size() - 1)];
}

}  // namespace qwick
