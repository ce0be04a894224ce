#include "engine/snapshot_points.h"

#include <algorithm>

namespace qwick {
namespace {

// Nearly all prompts share their first few tokens, and those of a message's header.
constexpr int kFewestForkTokens = 32;
// A history that brings fewer new tokens than this is computed again sooner than given a snapshot.
constexpr int kFewestHistoryTokens = 512;

// Returns the position of the point before.
int last_before(const std::vector<SnapshotPoint>& points, int begin, int position) {
  const auto after = std::ranges::upper_bound(points, position, {}, &SnapshotPoint::position);
  return after == points.begin() ? begin : std::prev(after)->position;
}

void add(std::vector<SnapshotPoint>& points, int position, SnapshotKind kind) {
  const auto next = std::ranges::lower_bound(points, position, {}, &SnapshotPoint::position);
  if (next != points.end() && next->position == position) {
    next->kind = std::max(next->kind, kind);
  } else {
    points.insert(next, {position, kind});
  }
}

// The message that is edited or replaced most often is the latest question.
void add_end_of_history(std::vector<SnapshotPoint>& points, const std::vector<int>& message_ends, int begin) {
  const auto question = std::ranges::find(points, SnapshotKind::kQuestion, &SnapshotPoint::kind);
  if (question == points.end()) return;
  const auto num_ends = std::ranges::upper_bound(message_ends, question->position) - message_ends.begin();
  if (num_ends < 2) return;
  const int position = message_ends[num_ends - 2];
  if (position - last_before(points, begin, position) >= kFewestHistoryTokens) {
    add(points, position, SnapshotKind::kInterval);
  }
}

// Another question is likeliest after the last picture. A video has too many to give each a snapshot.
void add_ends_of_pictures(std::vector<SnapshotPoint>& points, std::span<const MediaSpan> media, int begin,
                          int last, int interval) {
  for (const MediaSpan& span : media) {
    const int fewest_tokens = &span == &media.back() ? kPageTokens : interval / 8;
    if (span.end() <= last && span.end() - last_before(points, begin, span.end()) >= fewest_tokens) {
      add(points, span.end(), SnapshotKind::kInterval);
    }
  }
}

// An edit parts from the old prompt inside a message, so an interval is best at the end of the one before.
void add_intervals(std::vector<SnapshotPoint>& points, const std::vector<int>& message_ends, int begin,
                   int last, int interval) {
  for (int position = begin; position + interval < last;) {
    const int goal = position + interval;
    if (const int previous = last_before(points, begin, goal); previous > position) {
      position = previous;
      continue;
    }
    const auto after = std::ranges::upper_bound(message_ends, goal);
    const bool has_near_end = after != message_ends.begin() && *std::prev(after) > goal - interval / 2;
    position = has_near_end ? *std::prev(after) : goal;
    add(points, position, SnapshotKind::kInterval);
  }
}

}  // namespace

std::vector<SnapshotPoint> snapshot_points(const Request& request, int begin, int last, int interval) {
  // The last token is always computed, so an identical prompt could not use a snapshot after it.
  const int prompt_last = static_cast<int>(request.prompt.size()) - 1;
  std::vector<SnapshotPoint> points;
  std::vector<int> message_ends;
  for (const auto [boundary, kind] : request.boundaries) {
    const int position = std::min(boundary, prompt_last);
    if (position <= begin || position < kFewestSavedTokens) continue;
    switch (kind) {
      case PromptBoundary::kMessage: message_ends.push_back(position); break;
      case PromptBoundary::kShared: add(points, position, SnapshotKind::kShared); break;
      case PromptBoundary::kQuestion: add(points, position, SnapshotKind::kQuestion); break;
      case PromptBoundary::kTurn: add(points, position, SnapshotKind::kTurn); break;
    }
  }
  const int fewest_tokens = request.boundaries.empty() ? kFewestSavedTokens : kPageTokens;
  if (prompt_last - last_before(points, begin, prompt_last) >= fewest_tokens) {
    add(points, prompt_last, SnapshotKind::kPromptEnd);
  }
  std::ranges::sort(message_ends);
  add_end_of_history(points, message_ends, begin);
  add_ends_of_pictures(points, request.media, begin, last, interval);
  add_intervals(points, message_ends, begin, last, interval);
  return points;
}

void add_fork(std::vector<SnapshotPoint>& points, int begin, int position) {
  if (position - last_before(points, begin, position) >= kFewestForkTokens) {
    add(points, position, SnapshotKind::kFork);
  }
}

std::string explain_miss(const Request& request, std::span<const TokenId> keys, const Lookup& lookup,
                         const PrefixCache& cache) {
  if (cache.was_evicted(keys, lookup.length + kFewestSavedTokens, lookup.owner))
    return "a snapshot was evicted";
  if (lookup.num_matched < kFewestForkTokens) return {};
  std::string cause;
  if (lookup.parts) {
    cause = fmt::format("it changed at token {}", lookup.num_matched);
    const auto num_before = std::ranges::count_if(request.boundaries, [&](const PromptBoundary& boundary) {
      return boundary.kind == PromptBoundary::kMessage && boundary.position <= lookup.num_matched;
    });
    if (!request.boundaries.empty()) cause += fmt::format(", in message {}", num_before + 1);
  }
  if (lookup.num_matched - lookup.length < kFewestForkTokens) return cause;
  return fmt::format("{}{}there was no snapshot near token {}", cause, cause.empty() ? "" : ", and ",
                     lookup.num_matched);
}

}  // namespace qwick
