#pragma once

// Where in a prompt snapshots are taken.

#include "cache/prefix_cache.h"
#include "engine/request.h"

namespace qwick {

struct SnapshotPoint {
  int position = 0;
  SnapshotKind kind = SnapshotKind::kInterval;
  int32_t slot = kNoSlot;  // once a step writes it
};

// In order, for a sequence that computes from position `begin`, and whose last row is at `last`.
std::vector<SnapshotPoint> snapshot_points(const Request& request, int begin, int last, int interval);

// Adds a fork, unless `begin` or another point lies just before it.
void add_fork(std::vector<SnapshotPoint>& points, int begin, int position);

// Says why a prompt resumes no later than it does, or nothing if it only brings new tokens.
std::string explain_miss(const Request& request, std::span<const TokenId> keys, const Lookup& lookup,
                         const PrefixCache& cache);

}  // namespace qwick
