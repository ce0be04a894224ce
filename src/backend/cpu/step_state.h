#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/buffer.h"
#include "backend/step_rules.h"

namespace qwick::cpu {

// What each slot carries from step to step, and the current step's plan with all of that looked up.
class StepState {
 public:
  StepState() = default;
  StepState(const ModelConfig& config, const StepLimits& limits);
  static size_t bytes(const ModelConfig& config, const StepLimits& limits);

  void begin(const StepPlan& plan);
  // Moves the slots on by what the sampling rows drew, and marks the results that do not stay.
  void finish(std::span<TokenResult> results);

  int num_rows() const { return static_cast<int>(rows_.size()); }
  std::span<const ResolvedSequence> sequences() const { return sequences_; }
  std::span<const StepSnapshot> snapshots() const { return snapshots_; }
  std::span<const LogitRow> logit_rows() const { return logit_rows_; }
  std::span<const LogitBias> biases(const LogitRow& row) const {
    return std::span(biases_).subspan(row.first_bias, row.num_biases);
  }

  TokenId token(int row) const { return rows_[row].token; }
  // The row's own embedding, in BF16. Empty if it takes its token's.
  std::span<const uint16_t> embedding(int row) const { return rows_[row].embedding; }
  const ResolvedSequence& sequence_of(int row) const { return sequences_[rows_[row].sequence]; }
  int slot(int row) const { return sequence_of(row).slot; }
  int position(int row) const { return rows_[row].position; }
  // The drafts at or before a row.
  std::span<const TokenId> drafts_through(int row) const {
    return std::span(cursors_[slot(row)].drafts).first(std::max(sequence_of(row).drafts_through(row), 0));
  }
  // RoPE's cosines and then its sines, [rotary_size / 2] of each.
  const float* rotation(int row) const { return rotations_.data() + rotation_offset(row); }

  int page(int slot, int index) const { return page_tables_.data()[page_offset(slot, index)]; }
  // [vocab_size]
  TokenCount* counts(int slot) const { return counts_.data() + static_cast<size_t>(slot) * vocab_size_; }

 private:
  struct Row {
    TokenId token = 0;
    int sequence = 0;
    int position = 0;
    std::span<const uint16_t> embedding;
  };

  size_t rotation_offset(int row) const { return 2 * frequencies_.size() * row; }
  size_t page_offset(int slot, int index) const { return static_cast<size_t>(slot) * pages_a_slot_ + index; }
  void add_sequence(const StepSequence& planned, const StepPlan& plan);
  void add_row(const Row& row, const RopeShift& shift);
  void reset_history(const HistoryReset& reset, std::span<const TokenId> history_tokens) const;

  StepLimits limits_;
  int vocab_size_ = 0;
  size_t hidden_size_ = 0;
  int pages_a_slot_ = 0;
  std::vector<float> frequencies_;
  float rope_scale_ = 1;

  std::vector<SlotCursor> cursors_;
  Buffer<int32_t> page_tables_;
  Buffer<TokenCount> counts_;

  int draft_depth_ = -1;
  std::vector<ResolvedSequence> sequences_;
  std::vector<StepSnapshot> snapshots_;
  std::vector<Row> rows_;
  Buffer<float> rotations_;
  std::vector<uint16_t> embeddings_;
  std::vector<LogitRow> logit_rows_;
  std::vector<LogitBias> biases_;
};

}  // namespace qwick::cpu
