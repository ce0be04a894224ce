#include "backend/cuda/attention_plan.h"

#include <algorithm>

namespace qwick::cuda {

AttentionPlanner::AttentionPlanner(const Gpu& gpu, const AttentionShape& shape)
    : group_size_(shape.num_heads / shape.num_kv_heads),
      short_{true, kShortTileQueries, ceil_div(2 * gpu.num_sms, shape.num_kv_heads), kShortStageKeys},
      long_{false, long_tile_queries(gpu), std::max(gpu.num_sms / shape.num_kv_heads, 1), 8 * kPageTokens} {}

void AttentionPlanner::plan(std::span<const StepSequence> sequences) {
  split_rows_.clear();
  num_partial_rows_ = 0;
  plan(sequences, short_);
  plan(sequences, long_);
}

void AttentionPlanner::plan(std::span<const StepSequence> sequences, Kind& kind) {
  const auto num_query_tiles = [&](const StepSequence& sequence) {
    const bool is_of_kind = (sequence.num_rows <= kMaxShortRows) == kind.is_short;
    return is_of_kind ? ceil_div(sequence.num_rows * group_size_, kind.tile_queries) : 0;
  };
  int64_t total_keys = 0;
  for (const StepSequence& sequence : sequences)
    total_keys += int64_t{sequence.max_length} * num_query_tiles(sequence);
  const auto splits_of = [&](const StepSequence& sequence, int wanted_tiles) {
    const int64_t keys = std::max<int64_t>(ceil_div<int64_t>(total_keys, wanted_tiles), kind.least_keys);
    // An SM holds one long tile, so one too many would double the time. It has room for a spare short one.
    return static_cast<int>(kind.is_short ? ceil_div<int64_t>(sequence.max_length, keys)
                                          : std::max<int64_t>(sequence.max_length / keys, 1));
  };
  const auto tiles_for = [&](int wanted_tiles) {
    int num_tiles = 0;
    for (const StepSequence& sequence : sequences)
      num_tiles += num_query_tiles(sequence) * splits_of(sequence, wanted_tiles);
    return num_tiles;
  };
  // In keys. Starting and merging a tile costs about as much as the shortest split.
  const auto time_for = [&](int wanted_tiles) {
    int most_keys = 0;
    for (const StepSequence& sequence : sequences) {
      if (num_query_tiles(sequence) > 0)
        most_keys = std::max(most_keys, sequence.max_length / splits_of(sequence, wanted_tiles));
    }
    return int64_t{ceil_div(tiles_for(wanted_tiles), kind.wanted_tiles)} * (most_keys + kind.least_keys);
  };
  int wanted_tiles = kind.wanted_tiles;
  if (kind.is_short && sequences.size() > kManySequences && 2 * tiles_for(wanted_tiles) > 3 * wanted_tiles)
    wanted_tiles *= kManyWaves;
  if (!kind.is_short && time_for(2 * wanted_tiles) < time_for(wanted_tiles)) wanted_tiles *= 2;

  kind.tiles.clear();
  for (int index = 0; index < std::ssize(sequences); ++index) {
    const StepSequence& sequence = sequences[index];
    if (num_query_tiles(sequence) == 0) continue;
    const int wanted_splits = splits_of(sequence, wanted_tiles);
    const int split_keys =
        round_up(ceil_div(sequence.max_length, wanted_splits), std::min(kind.least_keys, kPageTokens));
    const int num_splits = ceil_div(sequence.max_length, split_keys);
    // The last queries see the most keys, so they start first.
    for (int tile = num_query_tiles(sequence) - 1; tile >= 0; --tile) {
      for (int split = 0; split < num_splits; ++split) {
        kind.tiles.push_back({index, tile * kind.tile_queries, split * split_keys, (split + 1) * split_keys,
                              num_splits > 1 ? num_partial_rows_ + split * sequence.num_rows : -1});
      }
    }
    if (num_splits == 1) continue;
    for (int row = 0; row < sequence.num_rows; ++row) {
      split_rows_.push_back(
          {sequence.first_row + row, num_partial_rows_ + row, sequence.num_rows, num_splits});
    }
    num_partial_rows_ += num_splits * sequence.num_rows;
  }
}

}  // namespace qwick::cuda
