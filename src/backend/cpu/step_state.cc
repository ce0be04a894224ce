#include "backend/cpu/step_state.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace qwick::cpu {

StepState::StepState(const ModelConfig& config, const StepLimits& limits)
    : limits_(limits),
      vocab_size_(config.vocab_size),
      hidden_size_(config.hidden_size),
      pages_a_slot_(ceil_div(limits.max_length, kPageTokens)),
      frequencies_(config.rope_frequencies),
      rope_scale_(config.rope_scale),
      cursors_(limits.num_slots),
      page_tables_(page_offset(limits.num_slots, 0), Paging::kSmall),
      counts_(static_cast<size_t>(limits.num_slots) * vocab_size_, Paging::kSmall),
      rotations_(rotation_offset(limits.max_rows)) {
  sequences_.reserve(limits.num_slots);
  snapshots_.reserve(kMaxStepSnapshots);
  rows_.reserve(limits.max_rows);
  if (limits.has_vision) embeddings_.reserve(limits.max_rows * hidden_size_);
  logit_rows_.reserve(limits.max_logit_rows);
}

size_t StepState::bytes(const ModelConfig& config, const StepLimits& limits) {
  const size_t slot_bytes =
      ceil_div(limits.max_length, kPageTokens) * sizeof(int32_t) + config.vocab_size * sizeof(TokenCount);
  const size_t row_bytes = config.attention.rotary_size * sizeof(float) +
                           (limits.has_vision ? config.hidden_size * sizeof(uint16_t) : 0);
  return limits.num_slots * slot_bytes + limits.max_rows * row_bytes;
}

void StepState::begin(const StepPlan& plan) {
  if (std::ssize(plan.tokens) > limits_.max_rows || std::ssize(plan.logit_rows) > limits_.max_logit_rows) {
    throw Error("a step of {} rows and {} logit rows is beyond the limits of {} and {}", plan.tokens.size(),
                plan.logit_rows.size(), limits_.max_rows, limits_.max_logit_rows);
  }
  for (const Transfer& transfer : plan.transfers) {
    if (transfer.route != Transfer::kOnDevice) throw Error("the CPU has no memory apart from the host's");
    if (transfer.kind == Transfer::kSlot) cursors_[transfer.to] = cursors_[transfer.from];
  }
  for (const auto& [slot, index, page] : plan.pages) page_tables_.data()[page_offset(slot, index)] = page;
  for (const HistoryReset& reset : plan.history_resets) reset_history(reset, plan.history_tokens);
  draft_depth_ = plan.draft_depth;
  snapshots_ = plan.snapshots;
  logit_rows_ = plan.logit_rows;
  biases_ = plan.biases;

  sequences_.clear();
  rows_.clear();
  for (const StepSequence& sequence : plan.sequences) add_sequence(sequence, plan);
  embeddings_ = plan.embeddings;
  for (size_t i = 0; i < plan.embedded_rows.size(); ++i) {
    rows_[plan.embedded_rows[i]].embedding = std::span(embeddings_).subspan(i * hidden_size_, hidden_size_);
  }
  for (const StepSnapshot& snapshot : snapshots_) {
    cursors_[snapshot.slot] = snapshot_cursor(snapshot, sequences_[snapshot.sequence]);
  }
}

void StepState::finish(std::span<TokenResult> results) {
  // One sequence's draws so far, and which logit rows gave them.
  TokenId drawn[kMaxShortRows] = {};
  size_t indexes[kMaxShortRows] = {};
  int num_drawn = 0;
  for (size_t index = 0; index < results.size(); ++index) {
    if (logit_rows_[index].target != kSample) continue;
    const ResolvedSequence& sequence = sequence_of(logit_rows_[index].row);
    SlotCursor& cursor = cursors_[sequence.slot];
    if (draft_depth_ >= 0) {
      cursor.drafts[draft_depth_] = results[index].token;
      continue;
    }
    drawn[num_drawn] = results[index].token;
    indexes[num_drawn++] = index;
    if (num_drawn <= sequence.num_drafts) continue;

    const int num_staying = accept_draws(drawn, sequence.num_drafts, cursor);
    for (int i = 0; i < num_drawn; ++i) {
      results[indexes[i]].stays = i < num_staying ? 1 : 0;
      if (i < num_staying && logit_rows_[indexes[i]].sampling.has_penalties())
        ++counts(sequence.slot)[drawn[i]];
    }
    num_drawn = 0;
  }
}

void StepState::add_sequence(const StepSequence& planned, const StepPlan& plan) {
  SlotCursor& cursor = cursors_[planned.slot];
  const int index = static_cast<int>(sequences_.size());
  const ResolvedSequence& sequence = sequences_.emplace_back(advance(planned, draft_depth_, cursor));
  for (int i = 0; i < sequence.num_rows; ++i) {
    const int row = sequence.first_row + i;
    add_row({cursor.resolve(plan.tokens[row]), index, sequence.position + i},
            plan.rope_shifts.empty() ? RopeShift{} : plan.rope_shifts[row]);
  }
  for (int row = sequence.first_row; row < num_rows(); ++row) {
    if (const int count = sequence.drafts_through(row); count > 0) cursor.drafts[count - 1] = token(row);
  }
}

void StepState::add_row(const Row& row, const RopeShift& shift) {
  float* cosines = rotations_.data() + rotation_offset(num_rows());
  float* sines = cosines + frequencies_.size();
  for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
    // The models were trained with the angle rounded to FP32.
    const float angle = static_cast<float>(row.position + shift.axes[pair % 3]) * frequencies_[pair];
    cosines[pair] = rope_scale_ * std::cos(angle);
    sines[pair] = rope_scale_ * std::sin(angle);
  }
  rows_.push_back(row);
}

void StepState::reset_history(const HistoryReset& reset, std::span<const TokenId> history_tokens) const {
  TokenCount* history = counts(reset.slot);
  std::fill_n(history, vocab_size_, 0);
  const auto tokens = history_tokens.subspan(reset.first_token);
  for (const TokenId token : tokens.first(reset.num_prompt_tokens)) history[token] = kInPrompt;
  for (const TokenId token : tokens.subspan(reset.num_prompt_tokens, reset.num_output_tokens))
    ++history[token];
}

}  // namespace qwick::cpu
