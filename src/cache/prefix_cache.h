#pragma once

// Lends slots and KV pages to running sequences, and fills the rest with what later ones may resume from.
// The memory itself is the back end's: whatever must move is queued as a Transfer. Steps and transfers run in
// order, so what is given back can be lent again at once.

#include <deque>
#include <limits>
#include <utility>

#include "cache/prefix_tree.h"

namespace qwick {

// Fewer tokens than this cost no more than one short step, so they are worth no snapshot.
constexpr int kFewestSavedTokens = 9;

struct CacheSizes {
  int num_slots = 0;
  int num_pages = 0;
  size_t slot_bytes = 0;  // 0 for a model with no state, which can resume at any token
  size_t page_bytes = 0;
  bool keeps_prefixes = true;
  int num_host_slots = 0;
  int num_host_pages = 0;
  size_t max_idle_bytes = std::numeric_limits<size_t>::max();  // on the device, that no sequence is using
};

// What a running sequence holds.
struct Lease {
  int32_t slot = kNoSlot;
  std::vector<int32_t> pages;  // in the order of their positions
  bool is_proven = false;      // what it leaves is likely to be resumed
  CacheOwner owner{};
};

// Lasts until the cache is next changed.
struct Lookup {
  int length = 0;                // where a sequence can resume
  int num_matched = 0;           // tokens that some cached sequence starts with too
  bool parts = false;            // that sequence goes on, with other tokens
  bool is_next_turn = false;     // it is the first to go on from an assistant header
  PrefixNode* last = nullptr;    // holds the token before `length`
  PrefixNode* source = nullptr;  // has the last snapshot at or before `length`, if there is one
  CacheOwner owner{};
};

class PrefixCache {
 public:
  explicit PrefixCache(const CacheSizes& sizes);

  bool keeps_prefixes() const { return sizes_.keeps_prefixes; }
  bool has_state() const { return sizes_.slot_bytes > 0; }

  Lookup look_up(std::span<const TokenId> tokens, CacheOwner owner = {});
  // Whether a snapshot of at least `shortest` of these tokens was dropped of late.
  bool was_evicted(std::span<const TokenId> tokens, int shortest, CacheOwner owner = {}) const;

  // Whether there is a slot and pages for `num_tokens`, with `num_spare_pages` left for other sequences.
  bool has_room(const Lookup& lookup, int num_tokens, int num_spare_pages) const;
  // Takes them. The slot and the first pages will hold `tokens` up to lookup.length. A new request, unlike a
  // preempted one, supersedes what its conversation left before that.
  Lease open(std::span<const TokenId> tokens, const Lookup& lookup, int num_tokens, bool is_new);
  // Makes the pages cover `num_tokens`, or takes none and returns false.
  bool grow(Lease& lease, int num_tokens);
  // The slot stays as the snapshot of `tokens`, which it must be able to go back to. They may be none.
  void close(Lease& lease, std::span<const TokenId> tokens);

  // A slot for a snapshot to be written to, or kNoSlot. It goes to `keep` or `give_back`.
  int32_t take_snapshot_slot(SnapshotKind kind);
  void copy_slot(int32_t from, int32_t to);
  void give_back(int32_t slot) { slots_.give_back(slot); }
  // Caches `tokens`, whose keys are in the lease's pages and whose state, if the model has any, is in `slot`.
  void keep(const Lease& lease, std::span<const TokenId> tokens, SnapshotKind kind, int32_t slot);

  // They must be made before the next step's other work.
  std::vector<Transfer> take_transfers() { return std::exchange(transfers_, {}); }

  // Drops every snapshot.
  void clear();
  // Slots and pages, on the device and the host, that anything holds.
  int num_used() const;
  int num_leased_pages() const { return num_leased_pages_; }
  size_t idle_bytes() const;

 private:
  struct Place {
    int32_t id = 0;
    bool is_on_host = false;
  };
  struct Evicted {
    int length = 0;
    size_t fingerprint = 0;
    CacheOwner owner{};
  };
  // Superseded snapshots come first, and then those that save the fewest tokens for their age.
  using Worth = std::pair<bool, double>;

  static std::vector<Place> pages_of(const Lookup& lookup);
  void note_hit(const Lookup& lookup) const;
  int32_t resume_slot(PrefixNode* source);
  void resume_pages(std::span<const Place> places, int length, Lease& lease);
  void fetch(Transfer::Kind kind, Place from, int32_t to);
  void hold(int32_t page);
  int32_t take_page();

  Worth worth(const PrefixNode& node) const;
  PrefixNode* least_worth(bool is_on_host);
  void evict_for_slot(PrefixNode& victim);
  void evict_for_pages();
  void spill_pages(PrefixNode& node);
  void evict(PrefixNode& node);
  void drop(PrefixNode& node);
  void trim();

  CacheSizes sizes_;
  IdPool slots_;
  IdPool pages_;
  IdPool host_slots_;
  IdPool host_pages_;
  PrefixTree tree_{pages_, host_pages_};

  std::vector<int32_t> num_leases_;  // of each page
  int num_leased_pages_ = 0;
  int num_snapshots_ = 0;
  int num_snapshot_slots_ = 0;  // on the device
  uint64_t now_ = 0;            // counts the sequences opened
  std::deque<Evicted> evicted_;
  std::vector<Transfer> transfers_;
};

}  // namespace qwick
