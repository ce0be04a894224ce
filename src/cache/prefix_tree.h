#pragma once

// A radix tree of token ids for each owner, whose nodes hold the KV pages of their tokens. What to keep in it
// is PrefixCache's business.

#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "backend/step_plan.h"
#include "base/cache_owner.h"
#include "cache/id_pool.h"

namespace qwick {

constexpr int pages_for(int num_tokens) { return ceil_div(num_tokens, kPageTokens); }

int common_length(std::span<const TokenId> first, std::span<const TokenId> second);

// Why a snapshot was taken. Where two reasons meet, the later in this list counts.
enum class SnapshotKind {
  kInterval,
  kEnd,        // where a sequence finished, or was cancelled or preempted
  kPromptEnd,  // before the last token of a prompt that names no better place
  kTurn,       // after the last assistant header
  kQuestion,   // after the assistant header that follows the latest user message
  kFork,       // where two prompts were seen to part
  kShared,     // after the tools or the system block
};

constexpr int32_t kNoSlot = -1;

struct Snapshot {
  SnapshotKind kind = SnapshotKind::kInterval;
  int32_t slot = kNoSlot;  // none for a model with no state, where it only keeps the pages before it alive
  bool is_on_host = false;
  bool is_passed = false;  // its conversation has a later one
  bool is_proven = false;  // its conversation has been resumed before
  int num_hits = 0;
  uint64_t last_hit = 0;   // or when it was taken
  int parted_at = 0;       // of a reply or tool loop: where the next turn went another way, if it did
  size_t fingerprint = 0;  // of the tokens just before it

  // One that several requests have resumed from is a fork, whatever it was taken for.
  bool is_superseded() const { return is_passed && num_hits < 2; }
};

struct PrefixNode {
  int begin = 0;  // the position of its first token
  std::vector<TokenId> tokens;
  // From the one that holds `begin`. Each is right from its own start up to the node's end.
  std::vector<int32_t> pages;
  bool has_host_pages = false;       // if so, all nodes below it have too
  std::optional<Snapshot> snapshot;  // at its end; every leaf has one
  uint64_t last_used = 0;

  CacheOwner owner{};
  PrefixNode* parent = nullptr;             // null for a root
  std::map<TokenId, PrefixNode*> children;  // by their first tokens
  std::list<PrefixNode>::iterator self;

  int end() const { return begin + static_cast<int>(tokens.size()); }
  int first_page() const { return begin / kPageTokens; }
};

class PrefixTree {
 public:
  struct Match {
    PrefixNode* node = nullptr;  // holds the last token that matched; a root if none did
    int length = 0;
  };

  // The pools must outlive the tree.
  PrefixTree(IdPool& device_pages, IdPool& host_pages)
      : device_pages_(device_pages), host_pages_(host_pages) {}
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;

  // All but the roots.
  std::list<PrefixNode>& nodes() { return nodes_; }

  Match match(std::span<const TokenId> tokens, CacheOwner owner);

  // Returns the node that ends with the last of `tokens`, which must not be empty. Every node on the way
  // trades its pages for a share of `pages`, which are on the device, so that no prefix is held twice.
  PrefixNode& insert(std::span<const TokenId> tokens, std::span<const int32_t> pages, CacheOwner owner);

  // Removes `node`, and then those above it, as far as they are no longer needed. A node with a snapshot
  // keeps its address.
  void prune(PrefixNode& node);

  // The node takes a share of each page.
  void replace_pages(PrefixNode& node, std::span<const int32_t> pages, bool are_on_host);

 private:
  IdPool& pool_of(const PrefixNode& node) { return node.has_host_pages ? host_pages_ : device_pages_; }
  PrefixNode& add_child(PrefixNode& parent, std::span<const TokenId> tokens);
  PrefixNode& split(PrefixNode& node, int position);
  void merge_into_child(PrefixNode& node);

  IdPool& device_pages_;
  IdPool& host_pages_;
  std::map<CacheOwner, PrefixNode> roots_;  // of the owners that have any node
  PrefixNode empty_root_;
  std::list<PrefixNode> nodes_;
};

}  // namespace qwick
