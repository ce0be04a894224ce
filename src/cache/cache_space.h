#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/step_plan.h"
#include "cache/id_pool.h"

namespace qwick {

constexpr int pages_for(int num_tokens) { return ceil_div(num_tokens, kPageTokens); }

// Which state slots are taken, and which KV pages each holds. The memory itself is the back end's.
class CacheSpace {
 public:
  CacheSpace(int num_slots, int num_pages) : slots_(num_slots), pages_(num_pages), tables_(num_slots) {}

  int num_free_slots() const { return slots_.num_free(); }
  int num_free_pages() const { return pages_.num_free(); }

  // Takes a slot with pages for `num_tokens`, if there is one and `num_spare_pages` would stay free.
  std::optional<int32_t> open(int num_tokens, int num_spare_pages);
  // Makes the slot's pages cover `num_tokens`, or takes none and returns false.
  bool grow(int32_t slot, int num_tokens);
  void close(int32_t slot);

  // In the order of their positions.
  std::span<const int32_t> pages(int32_t slot) const { return tables_[slot]; }

 private:
  IdPool slots_;
  IdPool pages_;
  std::vector<std::vector<int32_t>> tables_;
};

}  // namespace qwick
