#pragma once

#include <list>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/cache_owner.h"
#include "base/numbers.h"

namespace qwick {

// The tokens of the spans of text that one tokenizer has met most recently. An agent resends its whole
// conversation with each turn, and only the end is new. Any number of threads may use one at once.
class TokenCache {
 public:
  explicit TokenCache(size_t max_bytes) : max_bytes_(max_bytes) {}

  // Appends the tokens of `text`, and returns true, if they are known.
  bool append(std::string_view text, std::vector<TokenId>& tokens, CacheOwner owner = {});
  void remember(std::string_view text, std::span<const TokenId> tokens, CacheOwner owner = {});

  size_t bytes() const;

 private:
  using Key = std::pair<CacheOwner, std::string_view>;
  struct KeyHash {
    size_t operator()(const Key& key) const {
      return std::hash<CacheOwner>()(key.first) ^ std::hash<std::string_view>()(key.second);
    }
  };
  struct Entry {
    CacheOwner owner;
    std::string text;
    std::vector<TokenId> tokens;

    Key key() const { return {owner, text}; }
    size_t bytes() const;
  };

  const size_t max_bytes_;
  mutable std::mutex mutex_;
  size_t bytes_ = 0;
  std::list<Entry> entries_;  // the last used comes first
  std::unordered_map<Key, std::list<Entry>::iterator, KeyHash> by_text_;
};

}  // namespace qwick
