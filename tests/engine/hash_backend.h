#pragma once

// A back end whose "model" is a hash of the tokens that it really finds in a slot's pages. It throws
// std::logic_error at any plan that breaks the contract of backend/step_plan.h.

#include <algorithm>
#include <deque>
#include <map>
#include <stdexcept>

#include "backend/backend.h"
#include "backend/step_rules.h"
#include "engine/request.h"

namespace qwick {

using TokenCounts = std::map<TokenId, TokenCount>;

// Depends on everything that a real model's result would.
inline TokenResult hash_model(std::span<const TokenId> context, const LogitRow& row,
                              std::span<const LogitBias> biases, const TokenCounts& counts, int vocab_size) {
  uint64_t hash = 0;
  for (const TokenId token : context) hash = random_bits(hash, token);
  TokenResult result{.token = row.target, .is_finite = hash % 3000 == 0 ? 0 : 1};
  if (row.target == kSample) {
    if (row.sampling.temperature > 0) hash = random_bits(hash, row.sampling.seed);
    for (const auto [token, bias] : biases) hash = random_bits(hash, token + static_cast<int>(bias));
    if (row.sampling.has_penalties()) {
      for (const auto& [token, count] : counts) hash = random_bits(hash + token, count);
    }
    result.token = static_cast<TokenId>(hash % vocab_size);
  }
  result.logprob = static_cast<float>(hash >> 48) + static_cast<float>(row.num_top_logprobs);
  return result;
}

class HashBackend : public Backend {
 public:
  BackendTraits own_traits{"a hash", 1, 64, 4, false};
  DeviceMemory own_memory{size_t{8} << 30, size_t{8} << 30};
  std::function<void(const StepPlan&)> on_step;

  int num_steps_in_flight() const { return static_cast<int>(steps_.size()); }

  BackendTraits traits() const override { return own_traits; }
  DeviceMemory memory() const override { return own_memory; }
  size_t scratch_bytes(const ModelConfig& config, const StepLimits& limits) const override {
    return size_t{64} * limits.max_rows * config.hidden_size +
           sizeof(TokenCount) * limits.num_slots * (config.vocab_size + limits.max_length / kPageTokens);
  }
  size_t delta_slot_bytes(const DeltaShape& shape) const override {
    return sizeof(float) * shape.output_width() * (kDeltaHeadSize + 2 * kRingTokens);
  }
  size_t activation_bytes(Precision precision) const override {
    return precision == Precision::kFull ? 4 : 2;
  }

  void configure(const ModelConfig& config, const StepLimits& limits) override {
    vocab_size_ = config.vocab_size;
    limits_ = limits;
    slots_.resize(limits.num_slots);
  }
  std::unique_ptr<KvCache> make_kv_cache(int num_pages) override {
    pages_.resize(num_pages);
    return std::make_unique<KvCache>();
  }

  void begin_step(const StepPlan& plan) override {
    if (on_step) on_step(plan);
    check_sizes(plan);
    Step step;
    for (const StepSequence& sequence : plan.sequences) {
      require(std::ranges::count(step.slots, sequence.slot) == 0, "a slot comes once");
      step.slots.push_back(sequence.slot);
      if (sequence.starts == 0) continue;
      require(!is_in_flight(sequence.slot), "a slot is not reused while a step names it");
      slots_.at(sequence.slot) = {.generation = ++num_starts_};
    }
    for (const PageAssignment& assignment : plan.pages) assign(assignment);
    for (const HistoryReset& reset : plan.history_resets) reset_history(reset, plan);

    int next_row = 0;
    auto logit_row = plan.logit_rows.begin();
    for (const StepSequence& sequence : plan.sequences) {
      require(sequence.first_row == next_row && sequence.num_rows > 0, "sequences tile the rows");
      next_row += sequence.num_rows;
      const int position = write_tokens(sequence, plan);
      for (; logit_row != plan.logit_rows.end() && logit_row->row < next_row; ++logit_row) {
        require(logit_row->row >= sequence.first_row, "logit rows are in order");
        require(logit_row->target != kSample || logit_row->row == next_row - 1, "only a last row samples");
        const int length = position + logit_row->row - sequence.first_row + 1;
        step.results.push_back(evaluate(slots_[sequence.slot], length, *logit_row, plan));
      }
    }
    require(next_row == std::ssize(plan.tokens) && logit_row == plan.logit_rows.end(), "every row is used");
    steps_.push_back(std::move(step));
  }

  std::vector<TokenResult> collect_step() override {
    require(!steps_.empty(), "only a begun step is collected");
    std::vector<TokenResult> results = std::move(steps_.front().results);
    steps_.pop_front();
    return results;
  }

  // The hash needs none of the rest.
  DeviceRates measure_rates() override { return {}; }
  std::unique_ptr<Matrix> load_matrix(const StoredMatrix&) override { return std::make_unique<Matrix>(); }
  std::unique_ptr<Vector> load_vector(std::span<const float>) override { return std::make_unique<Vector>(); }
  std::unique_ptr<Activations> make_activations(int, int, Precision) override {
    return std::make_unique<Activations>();
  }
  std::unique_ptr<DeltaCache> make_delta_cache() override { return std::make_unique<DeltaCache>(); }
  void end_step(Activations&) override {}
  void embed(const Matrix&, Activations&) override {}
  void norm_project(const Activations&, const Norm&, const Matrix&, const Vector*, Activations&) override {}
  void attend(Activations&, const AttentionWeights&, KvCache&, Activations&) override {}
  void delta_rule(Activations&, const DeltaWeights&, DeltaCache&, Activations&) override {}
  void project_add(const Activations&, const Matrix&, Activations&) override {}
  void feed_forward(const Norm&, const FeedForwardWeights&, Activations&) override {}
  void mix_experts(const Norm&, const Activations&, const FeedForwardWeights&, const FeedForwardWeights&,
                   Activations&) override {}
  void project_logits(const Activations&, const Norm&, const Matrix&, Activations&) override {}
  std::vector<float> read(const Activations&, int) override { return {}; }
  void write(std::span<const float>, Activations&) override {}
  void poison(KvCache&) override {}
  void poison(DeltaCache&) override {}

 private:
  struct Slot {
    int generation = 0;  // tells the sequences that have used a slot apart
    SlotCursor cursor;
    std::vector<int32_t> pages;
    TokenCounts counts;
    bool has_history = false;
  };
  struct Page {
    int32_t slot = 0;
    int generation = -1;
    TokenId tokens[kPageTokens] = {};
  };
  struct Step {
    std::vector<int32_t> slots;
    std::vector<TokenResult> results;
  };

  static void require(bool holds, const char* rule) {
    if (!holds) throw std::logic_error(std::string("A plan breaks the rule that ") + rule);
  }

  bool is_in_flight(int32_t slot) const {
    return std::ranges::any_of(steps_,
                               [&](const Step& step) { return std::ranges::count(step.slots, slot) > 0; });
  }

  void check_sizes(const StepPlan& plan) const {
    require(num_steps_in_flight() < own_traits.max_steps_in_flight, "few steps are in flight");
    require(!plan.tokens.empty() && std::ssize(plan.tokens) <= limits_.max_rows, "rows are limited");
    require(std::ssize(plan.logit_rows) <= limits_.max_logit_rows, "logit rows are limited");
    require(std::ssize(plan.pages) <= limits_.max_rows / kPageTokens + 2 * limits_.num_slots,
            "page assignments are limited");
    require(std::ssize(plan.biases) <= kMaxLogitBiases * limits_.num_slots, "biases are limited");
    require(std::ssize(plan.history_tokens) <= limits_.max_length + limits_.max_rows, "history is limited");
  }

  void assign(const PageAssignment& assignment) {
    Slot& slot = slots_.at(assignment.slot);
    Page& page = pages_.at(assignment.page);
    require(assignment.index == std::ssize(slot.pages), "pages come in order");
    require(page.generation != slots_[page.slot].generation || !is_in_flight(page.slot),
            "a page is not reused while a step names it");
    slot.pages.push_back(assignment.page);
    page = {assignment.slot, slot.generation};
  }

  void reset_history(const HistoryReset& reset, const StepPlan& plan) {
    Slot& slot = slots_.at(reset.slot);
    slot.counts.clear();
    slot.has_history = true;
    for (int i = 0; i < reset.num_prompt_tokens + reset.num_output_tokens; ++i) {
      TokenCount& count = slot.counts[plan.history_tokens.at(reset.first_token + i)];
      count = i < reset.num_prompt_tokens ? kInPrompt : count + 1;
    }
  }

  TokenId& token_at(const Slot& slot, int position) {
    Page& page = pages_[slot.pages.at(position / kPageTokens)];
    require(page.generation == slot.generation, "a page has one owner");
    return page.tokens[position % kPageTokens];
  }

  // Returns the position of the first row.
  int write_tokens(const StepSequence& sequence, const StepPlan& plan) {
    Slot& slot = slots_.at(sequence.slot);
    const ResolvedSequence resolved = advance(sequence, slot.cursor);
    const int lag = resolved.position - sequence.confirmed_length;
    require(lag >= 0 && lag <= (resolved.is_short() ? kMaxShortRows : 0), "the confirmed length keeps up");
    require(slot.cursor.length <= sequence.max_length && sequence.max_length <= limits_.max_length &&
                sequence.max_length <= std::ssize(slot.pages) * kPageTokens,
            "pages cover the length");
    for (int i = 0; i < sequence.num_rows; ++i) {
      const TokenId token = plan.tokens.at(sequence.first_row + i);
      require(token >= kLastSampled && token < vocab_size_, "tokens are in the vocabulary");
      token_at(slot, resolved.position + i) = token == kLastSampled ? slot.cursor.last_sampled : token;
    }
    return resolved.position;
  }

  TokenResult evaluate(Slot& slot, int length, const LogitRow& row, const StepPlan& plan) {
    std::vector<TokenId> context(length);
    for (int position = 0; position < length; ++position) context[position] = token_at(slot, position);
    require(row.first_bias + row.num_biases <= std::ssize(plan.biases), "biases are in the plan");
    const auto biases = std::span(plan.biases).subspan(row.first_bias, row.num_biases);
    const TokenResult result = hash_model(context, row, biases, slot.counts, vocab_size_);
    if (row.target != kSample) return result;
    const Sampling& sampling = row.sampling;
    require(slot.has_history || !sampling.has_penalties(), "penalties have a history");
    require(sampling.top_k >= 0 && sampling.top_k < vocab_size_ && sampling.top_p > 0 &&
                (sampling.temperature == 0 || sampling.temperature >= 1e-5F),
            "sampling is in range");
    slot.cursor.last_sampled = result.token;
    ++slot.counts[result.token];
    return result;
  }

  int vocab_size_ = 0;
  StepLimits limits_;
  std::vector<Slot> slots_;
  std::vector<Page> pages_;
  std::deque<Step> steps_;
  int num_starts_ = 0;
};

}  // namespace qwick
