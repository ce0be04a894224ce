#include "backend/cpu/step_state.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace qwick::cpu {

StepState::StepState(const ModelConfig& config, const StepLimits& limits)
    : limits_(limits),
      vocab_size_(config.vocab_size),
      pages_a_slot_(ceil_div(limits.max_length, kPageTokens)),
      frequencies_(config.rope_frequencies),
      cursors_(limits.num_slots),
      page_tables_(page_offset(limits.num_slots, 0), Paging::kSmall),
      counts_(static_cast<size_t>(limits.num_slots) * vocab_size_, Paging::kSmall),
      rotations_(rotation_offset(limits.max_rows)) {
  sequences_.reserve(limits.num_slots);
  rows_.reserve(limits.max_rows);
  logit_rows_.reserve(limits.max_logit_rows);
}

size_t StepState::bytes(const ModelConfig& config, const StepLimits& limits) {
  const size_t slot_bytes =
      ceil_div(limits.max_length, kPageTokens) * sizeof(int32_t) + config.vocab_size * sizeof(TokenCount);
  return limits.num_slots * slot_bytes + limits.max_rows * (config.attention.rotary_size * sizeof(float));
}

void StepState::begin(const StepPlan& plan) {
  if (std::ssize(plan.tokens) > limits_.max_rows || std::ssize(plan.logit_rows) > limits_.max_logit_rows) {
    throw Error("a step of {} rows and {} logit rows is beyond the limits of {} and {}", plan.tokens.size(),
                plan.logit_rows.size(), limits_.max_rows, limits_.max_logit_rows);
  }
  for (const auto& [slot, index, page] : plan.pages) page_tables_.data()[page_offset(slot, index)] = page;
  for (const HistoryReset& reset : plan.history_resets) reset_history(reset, plan.history_tokens);
  logit_rows_ = plan.logit_rows;
  biases_ = plan.biases;

  sequences_.clear();
  rows_.clear();
  for (const StepSequence& sequence : plan.sequences) {
    SlotCursor& cursor = cursors_[sequence.slot];
    const int position = sequences_.emplace_back(advance(sequence, cursor)).position;
    for (int i = 0; i < sequence.num_rows; ++i) {
      const TokenId token = plan.tokens[sequence.first_row + i];
      add_row({token == kLastSampled ? cursor.last_sampled : token, sequence.slot, position + i});
    }
  }
}

void StepState::add_row(const Row& row) {
  float* cosines = rotations_.data() + rotation_offset(num_rows());
  float* sines = cosines + frequencies_.size();
  for (size_t pair = 0; pair < frequencies_.size(); ++pair) {
    // The models were trained with the angle rounded to FP32.
    const float angle = static_cast<float>(row.position) * frequencies_[pair];
    cosines[pair] = std::cos(angle);
    sines[pair] = std::sin(angle);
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
