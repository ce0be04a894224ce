#include "text/token_cache.h"

namespace qwick {

size_t TokenCache::Entry::bytes() const {
  constexpr size_t kOverhead = 192;  // the nodes of the list and the map, and the allocator's headers
  return kOverhead + text.size() + tokens.size() * sizeof(TokenId);
}

bool TokenCache::append(std::string_view text, std::vector<TokenId>& tokens, CacheOwner owner) {
  const std::lock_guard lock(mutex_);
  const auto found = by_text_.find({owner, text});
  if (found == by_text_.end()) return false;
  entries_.splice(entries_.begin(), entries_, found->second);
  tokens.insert(tokens.end(), found->second->tokens.begin(), found->second->tokens.end());
  return true;
}

void TokenCache::remember(std::string_view text, std::span<const TokenId> tokens, CacheOwner owner) {
  // One huge span must not push out every conversation.
  if (text.size() + tokens.size_bytes() > max_bytes_ / 8) return;
  Entry entry{owner, std::string(text), {tokens.begin(), tokens.end()}};
  const std::lock_guard lock(mutex_);
  if (by_text_.contains(entry.key())) return;
  bytes_ += entry.bytes();
  entries_.push_front(std::move(entry));
  by_text_.emplace(entries_.front().key(), entries_.begin());
  while (bytes_ > max_bytes_) {
    bytes_ -= entries_.back().bytes();
    by_text_.erase(entries_.back().key());
    entries_.pop_back();
  }
}

size_t TokenCache::bytes() const {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

}  // namespace qwick
