#include "cache/cache_space.h"

namespace qwick {

std::optional<int32_t> CacheSpace::open(int num_tokens, int num_spare_pages) {
  if (slots_.num_free() == 0 || pages_for(num_tokens) + num_spare_pages > pages_.num_free()) return {};
  const int32_t slot = slots_.take();
  grow(slot, num_tokens);
  return slot;
}

bool CacheSpace::grow(int32_t slot, int num_tokens) {
  std::vector<int32_t>& table = tables_[slot];
  const int num_missing = pages_for(num_tokens) - static_cast<int>(table.size());
  if (num_missing > pages_.num_free()) return false;
  for (int i = 0; i < num_missing; ++i) table.push_back(pages_.take());
  return true;
}

void CacheSpace::close(int32_t slot) {
  // Last page first, so that the next sequence gets them in the same order.
  for (std::vector<int32_t>& table = tables_[slot]; !table.empty(); table.pop_back()) {
    pages_.give_back(table.back());
  }
  slots_.give_back(slot);
}

}  // namespace qwick
