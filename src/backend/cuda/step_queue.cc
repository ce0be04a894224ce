#include "backend/cuda/step_queue.h"

#include <algorithm>

#include "base/error.h"

namespace qwick::cuda {

StepQueue::StepQueue(const Gpu& gpu, const ModelConfig& config, const StepLimits& limits, Arena& arena)
    : gpu_(gpu), limits_(limits), attention_(gpu, config.attention) {
  sampler_.vocab_size = config.vocab_size;
  if (sampler_.num_groups() > kMostTokenGroups) {
    throw Error("the vocabulary has {} tokens, and the GPU takes at most {}", config.vocab_size,
                kMostTokenGroups * kTokenGroup);
  }
  const size_t slots = limits.num_slots;
  const size_t logit_rows = limits.max_logit_rows;
  const size_t picture_rows = limits.has_vision ? limits.max_rows : 0;
  const int num_pages = ceil_div(limits.max_length, kPageTokens);
  sampler_.step = {
      .counts = arena.take<StepCounts>(1),
      .sequences = arena.take<ResolvedSequence>(slots),
      .rows = arena.take<ResolvedRow>(limits.max_rows),
      .logit_rows = arena.take<LogitRow>(logit_rows),
      .short_tiles = arena.take<AttentionTile>(attention_.most_short_tiles(limits.max_rows)),
      .long_tiles = arena.take<AttentionTile>(attention_.most_long_tiles(limits.max_rows)),
      .split_rows = arena.take<SplitRow>(limits.max_rows),
      .chunks = arena.take<ScanChunk>(limits.max_rows / kChunkTokens + slots + kMaxStepSnapshots),
      .first_chunks = arena.take<int32_t>(slots + 1),
      .snapshots = arena.take<StepSnapshot>(kMaxStepSnapshots),
      .cursors = arena.take<SlotCursor>(slots),
      .page_table = {arena.take<int32_t>(slots * num_pages), num_pages},
      .picture_rows = arena.take<PictureRow>(picture_rows),
      .embeddings = {arena.take<Bf16>(picture_rows * config.hidden_size), config.hidden_size}};
  const int padded_vocab = round_up(config.vocab_size, 8);
  sampler_.group_largest = {arena.take<float>(logit_rows * sampler_.num_groups()), sampler_.num_groups()};
  sampler_.token_counts = {arena.take<TokenCount>(slots * padded_vocab), padded_vocab};
  sampler_.log_sums = arena.take<float>(logit_rows);
  sampler_.drawn = arena.take<TokenId>(logit_rows);

  const size_t partial_heads =
      static_cast<size_t>(attention_.most_partial_rows()) * config.attention.num_heads;
  partials_ = {arena.take<float>(partial_heads * config.attention.head_size),
               arena.take<float>(partial_heads)};
}

StepShape StepQueue::covering_shape(int num_rows) const {
  return {.counts = {.rows = num_rows,
                     .sequences = std::min(num_rows, limits_.num_slots),
                     .logit_rows = std::min(num_rows, limits_.max_logit_rows),
                     .short_tiles = attention_.most_short_tiles(num_rows),
                     .split_rows = num_rows}};
}

void StepQueue::make_lists(const StepPlan& plan) {
  attention_.plan(plan.sequences);
  rows_.clear();
  chunks_.clear();
  shape_.first_chunks.assign(1, 0);
  auto snapshot = plan.snapshots.begin();
  for (int index = 0; index < std::ssize(plan.sequences); ++index) {
    const StepSequence& sequence = plan.sequences[index];
    for (int i = 0; i < sequence.num_rows; ++i) rows_.push_back({plan.tokens[sequence.first_row + i], index});
    if (sequence.num_rows <= kMaxShortRows) continue;
    for (int token = 0; token < sequence.num_rows; token += chunks_.back().num_tokens) {
      ScanChunk& chunk =
          chunks_.emplace_back(ScanChunk{index, token, std::min(kChunkTokens, sequence.num_rows - token)});
      if (snapshot != plan.snapshots.end() && snapshot->sequence == index &&
          snapshot->num_rows <= token + chunk.num_tokens) {
        chunk.num_tokens = snapshot->num_rows - token;
        chunk.snapshot_slot = snapshot++->slot;
      }
    }
    shape_.first_chunks.push_back(static_cast<int32_t>(chunks_.size()));
  }
  const auto count = [](const auto& list) { return static_cast<int32_t>(list.size()); };
  picture_rows_.clear();
  if (!plan.rope_shifts.empty() || !plan.embedded_rows.empty()) {
    if (!limits_.has_vision) throw Error("a step has a picture, but the back end was set up for text alone");
    picture_rows_.resize(rows_.size());
    for (int i = 0; i < count(plan.rope_shifts); ++i) picture_rows_[i].shift = plan.rope_shifts[i];
    for (int i = 0; i < count(plan.embedded_rows); ++i) picture_rows_[plan.embedded_rows[i]].embedding = i;
  }
  shape_.counts = {count(rows_),
                   count(plan.sequences),
                   count(plan.logit_rows),
                   count(attention_.short_tiles()),
                   count(attention_.split_rows()),
                   count(picture_rows_)};
  shape_.long_tiles = count(attention_.long_tiles());
  wants_logprobs_ =
      std::ranges::any_of(plan.logit_rows, [](const LogitRow& row) { return row.num_top_logprobs >= 0; });
  has_biases_ = !plan.biases.empty();
  has_drafts_ = plan.draft_depth < 0 && std::ranges::any_of(plan.sequences, [](const StepSequence& one) {
                  return one.num_drafts > 0;
                });
  shape_.snapshots = count(plan.snapshots);
  sampler_.draft_depth = plan.draft_depth;
}

PinnedPlan StepQueue::lay_out(const StepPlan& plan, Arena& arena, InFlight& step, bool writes) {
  const auto pin = [&]<typename T>(const std::vector<T>& list) {
    T* pinned = arena.take<T>(list.size());
    if (writes) std::ranges::copy(list, pinned);
    return pinned;
  };
  const auto copy = [&]<typename T>(const std::vector<T>& list, T* to) {
    return PinnedPlan::Copy{reinterpret_cast<const int32_t*>(pin(list)), reinterpret_cast<int32_t*>(to),
                            static_cast<int>(list.size() * sizeof(T) / sizeof(int32_t))};
  };
  sampler_.biases = pin(plan.biases);
  history_tokens_ = pin(plan.history_tokens);
  sampler_.results = arena.take<TokenResult>(plan.logit_rows.size());
  step.results = {sampler_.results, plan.logit_rows.size()};
  if (writes) std::ranges::fill(step.results, TokenResult{});
  const DeviceStep& to = device();
  return {.counts = shape_.counts,
          .draft_depth = plan.draft_depth,
          .num_pages = static_cast<int>(plan.pages.size()),
          .num_snapshots = shape_.snapshots,
          .sequences = pin(plan.sequences),
          .rows = pin(rows_),
          .pages = pin(plan.pages),
          .snapshots = pin(plan.snapshots),
          .copies = {copy(plan.logit_rows, to.logit_rows), copy(attention_.short_tiles(), to.short_tiles),
                     copy(attention_.long_tiles(), to.long_tiles),
                     copy(attention_.split_rows(), to.split_rows), copy(chunks_, to.chunks),
                     copy(shape_.first_chunks, to.first_chunks), copy(picture_rows_, to.picture_rows)}};
}

std::byte* StepQueue::GrowingBytes::reserve(size_t bytes) {
  if (bytes > capacity) {
    capacity = std::max(2 * bytes, size_t{512} << 10);
    memory = allocate_pinned(capacity);
  }
  return memory.get();
}

void StepQueue::send_embeddings(std::span<const Bf16> embeddings) {
  if (!embeddings_sent_) embeddings_sent_ = make_event();
  check(cudaEventSynchronize(embeddings_sent_.get()), "running a step");
  auto* pinned = reinterpret_cast<Bf16*>(embeddings_.reserve(embeddings.size_bytes()));
  std::ranges::copy(embeddings, pinned);
  check(cudaMemcpyAsync(device().embeddings.values, pinned, embeddings.size_bytes(), cudaMemcpyHostToDevice,
                        gpu_.stream),
        "sending a picture's embeddings");
  check(cudaEventRecord(embeddings_sent_.get(), gpu_.stream), "sending a picture's embeddings");
}

void StepQueue::begin(const StepPlan& plan) {
  make_lists(plan);
  if (!plan.embeddings.empty()) send_embeddings(plan.embeddings);
  InFlight& step = in_flight_[num_ended_ % in_flight_.size()];
  Arena sizes;
  lay_out(plan, sizes, step, false);
  if (!step.done) step.done = make_event();
  Arena arena(step.plan.reserve(sizes.used_bytes()));
  const PinnedPlan pinned = lay_out(plan, arena, step, true);
  for (const HistoryReset& reset : plan.history_resets) reset_history(gpu_, sampler_, reset, history_tokens_);
  resolve_step(gpu_, pinned, device());
}

void StepQueue::end(Rows<float> logits, const TokenMasks& masks) {
  InFlight& step = in_flight_[num_ended_++ % in_flight_.size()];
  if (const int num_rows = shape_.counts.logit_rows; num_rows > 0 && logits.values != nullptr) {
    sampler_.logits = logits;
    if (wants_logprobs_) find_top_logprobs(gpu_, sampler_, num_rows);
    if (has_biases_) apply_biases(gpu_, sampler_, num_rows);
    if (const int num_masks = static_cast<int>(masks.logit_rows.size()); num_masks > 0) {
      auto* rows =
          reinterpret_cast<int32_t*>(step.masks.reserve((num_masks + masks.words.size()) * sizeof(int32_t)));
      auto* words = reinterpret_cast<uint32_t*>(std::ranges::copy(masks.logit_rows, rows).out);
      std::ranges::copy(masks.words, words);
      apply_masks(gpu_, sampler_, rows, words, num_masks);
    }
    draw_tokens(gpu_, sampler_, num_rows);
    if (has_drafts_) accept_drafts(gpu_, sampler_, num_rows);
  }
  check(cudaEventRecord(step.done.get(), gpu_.stream), "ending a step");
}

std::vector<TokenResult> StepQueue::collect() {
  const InFlight& step = in_flight_[num_collected_++ % in_flight_.size()];
  check(cudaEventSynchronize(step.done.get()), "running a step");
  return {step.results.begin(), step.results.end()};
}

}  // namespace qwick::cuda
