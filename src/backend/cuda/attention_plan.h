#pragma once

// Cuts a step's attention into tiles of about equal cost.

#include "backend/cuda/attention.h"

namespace qwick::cuda {

class AttentionPlanner {
 public:
  AttentionPlanner(const Gpu& gpu, const AttentionShape& shape);

  void plan(std::span<const StepSequence> sequences);

  const std::vector<AttentionTile>& short_tiles() const { return short_.tiles; }
  const std::vector<AttentionTile>& long_tiles() const { return long_.tiles; }
  const std::vector<SplitRow>& split_rows() const { return split_rows_; }

  // Bounds for any step of so many rows.
  int most_short_tiles(int num_rows) const {
    return num_rows + (num_rows > kManySequences ? kManyWaves : 1) * short_.wanted_tiles;
  }
  int most_long_tiles(int num_rows) const { return num_rows + 2 * long_.wanted_tiles; }
  int most_partial_rows() const { return kManyWaves * most_partial_rows(short_) + most_partial_rows(long_); }

 private:
  // Once short tiles no longer fit the card at once, shorter splits keep the last ones from running alone.
  static constexpr int kManySequences = 64;
  static constexpr int kManyWaves = 4;

  struct Kind {
    bool is_short;
    int tile_queries;
    int wanted_tiles;  // so many fill the card
    int least_keys;    // of a split
    std::vector<AttentionTile> tiles;
  };

  void plan(std::span<const StepSequence> sequences, Kind& kind);
  // The sequences that are split make at most twice the wanted tiles.
  int most_partial_rows(const Kind& kind) const {
    return ceil_div(2 * kind.wanted_tiles * kind.tile_queries, group_size_);
  }

  int group_size_;
  Kind short_;
  Kind long_;
  std::vector<SplitRow> split_rows_;
  int num_partial_rows_ = 0;
};

}  // namespace qwick::cuda
