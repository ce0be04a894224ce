#include "engine/round.h"

#include <algorithm>

namespace qwick {
namespace {

int32_t size_of(const auto& list) { return static_cast<int32_t>(list.size()); }

// Samples from the row that was planned last. A draft shares the seed of the draw that will check it, so the
// two agree as often as their distributions allow.
void add_sample(const Reply& reply, StepPlan& plan) {
  const Request& request = reply.job().request;
  LogitRow row{.row = size_of(plan.tokens) - 1,
               .num_top_logprobs = plan.draft_depth < 0 ? request.num_top_logprobs.value_or(-1) : -1,
               .first_bias = size_of(plan.biases),
               .num_biases = size_of(request.logit_biases),
               .sampling = request.sampling};
  row.sampling.seed = random_bits(request.sampling.seed, reply.choice());
  plan.logit_rows.push_back(row);
  plan.biases.insert(plan.biases.end(), request.logit_biases.begin(), request.logit_biases.end());
}

// Gives the rows that were planned last the positions of a reply.
void shift_past_pictures(const Sequence& sequence, int num_rows, StepPlan& plan) {
  if (!sequence.pictured) return;
  const int32_t shift = sequence.pictured->text_shifts.back();
  plan.rope_shifts.resize(plan.tokens.size());
  std::ranges::fill(std::span(plan.rope_shifts).last(num_rows), RopeShift{{shift, shift, shift}});
}

}  // namespace

void RoundWriter::begin(int num_mtp_steps) {
  steps_ = std::span(plans_).first(num_mtp_steps + 1);
  for (int depth = 0; StepPlan & plan : steps_) {
    plan.draft_depth = depth < num_mtp_steps ? depth++ : -1;
    plan.transfers.clear();
    plan.sequences.clear();
    plan.tokens.clear();
    plan.rope_shifts.clear();
    plan.embedded_rows.clear();
    plan.embeddings.clear();
    plan.pages.clear();
    plan.snapshots.clear();
    plan.logit_rows.clear();
    plan.biases.clear();
    plan.history_resets.clear();
    plan.history_tokens.clear();
  }
}

void RoundWriter::add(Sequence& sequence, Round& round) {
  Seat& seat = sequence.seat;
  if (seat.num_rows == 0) return;
  StepPlan& plan = steps_.back();
  const int32_t first_row = size_of(plan.tokens);
  const int32_t first_logit_row = size_of(plan.logit_rows);
  // Rows of a reply are confirmed only once the host has seen the token after them. Those of a prompt are
  // never taken back.
  const bool is_prompt = !seat.is_decoding;
  bool is_only_checked = false;
  if (is_prompt) {
    is_only_checked = add_prompt_rows(sequence);
    if (seat.num_rows == 0) return;
    round.chunks.push_back({seat.length, seat.num_rows});
  } else {
    seat.confirmed_length = std::max(seat.confirmed_length, sequence.context_size() - 1);
    add_reply_rows(sequence);
  }

  plan.sequences.push_back({.slot = seat.lease.slot,
                            .first_row = first_row,
                            .num_rows = seat.num_rows,
                            .start_length = seat.has_begun ? kContinue : seat.length,
                            .confirmed_length = seat.confirmed_length,
                            .max_length = seat.length + seat.num_rows,
                            .num_drafts = seat.drafts.count});
  seat.length += seat.num_rows;
  if (is_prompt) seat.confirmed_length = seat.length;
  for (int& index = seat.num_assigned_pages; index < pages_for(seat.length); ++index) {
    steps_.front().pages.push_back({seat.lease.slot, index, seat.lease.pages[index]});
  }
  seat.has_begun = true;
  ++seat.num_rounds;
  round.members.push_back(
      {&sequence, seat.num_rows, size_of(plan.logit_rows) - first_logit_row, seat.drafts, is_only_checked});
}

std::span<const StepPlan> RoundWriter::end() {
  steps_.front().transfers = cache_.take_transfers();
  for (const auto& [from, to] : slot_copies_) cache_.copy_slot(from, to);
  slot_copies_.clear();
  for (StepPlan& plan : steps_) {
    if (!plan.rope_shifts.empty()) plan.rope_shifts.resize(plan.tokens.size());
  }
  return steps_;
}

void RoundWriter::add_reply_rows(Sequence& sequence) {
  const Seat& seat = sequence.seat;
  const auto token_of = [&](int row) {
    if (row == 0) return seat.num_rounds > 0 ? kLastSampled : sequence.context().back();
    return seat.drafts.are_copied ? sequence.draft_history.index.guess(sequence.context(), row - 1)
                                  : drafted_token(row - 1);
  };
  for (int depth = 0; depth < seat.drafts.num_mtp_steps(); ++depth) {
    StepPlan& plan = steps_[depth];
    plan.sequences.push_back({.slot = seat.lease.slot,
                              .first_row = size_of(plan.tokens),
                              .num_rows = 1,
                              .confirmed_length = seat.confirmed_length,
                              .max_length = seat.length + depth + 1});
    plan.tokens.push_back(token_of(depth));
    add_sample(sequence.reply, plan);
    shift_past_pictures(sequence, 1, plan);
  }
  for (int row = 0; row < seat.num_rows; ++row) {
    steps_.back().tokens.push_back(token_of(row));
    add_sample(sequence.reply, steps_.back());
  }
  shift_past_pictures(sequence, seat.num_rows, steps_.back());
}

// Returns whether its only logit row is there to check it.
bool RoundWriter::add_prompt_rows(Sequence& sequence) {
  Seat& seat = sequence.seat;
  StepPlan& plan = steps_.back();
  const Job& job = sequence.reply.job();
  const auto samples = [&] { return job.max_tokens > 0 && seat.num_rows == sequence.num_rows_left(); };
  const bool has_penalties = job.request.sampling.has_penalties();
  // A step brings a bounded amount of history, so this one's last row may have to wait for the next.
  const auto num_history = std::ssize(plan.history_tokens) + sequence.context_size();
  if (samples() && has_penalties && num_history > int64_t{limits_.max_length} + limits_.max_rows) {
    if (--seat.num_rows == 0) return false;
  }
  if (cache_.has_state()) add_snapshots(seat);

  const std::span<const TokenId> context = sequence.context();
  const int32_t row_of_start = size_of(plan.tokens) - seat.length;
  const int end = seat.length + seat.num_rows;
  const size_t num_logit_rows = plan.logit_rows.size();
  plan.tokens.insert(plan.tokens.end(), context.begin() + seat.length, context.begin() + end);
  if (sequence.pictured) add_pictures(sequence);
  for (; sequence.is_scoring() && sequence.num_scores < end; ++sequence.num_scores) {
    plan.logit_rows.push_back({.row = row_of_start + sequence.num_scores,
                               .target = job.request.prompt[sequence.num_scores + 1],
                               .num_top_logprobs = job.request.num_top_prompt_logprobs.value_or(0)});
  }
  if (samples()) {
    if (has_penalties) add_history(sequence);
    add_sample(sequence.reply, plan);
    seat.is_decoding = true;
  }
  // Nothing is cached until finite logits have been seen at or after it.
  if (plan.logit_rows.size() > num_logit_rows || !cache_.keeps_prefixes()) return false;
  plan.logit_rows.push_back({.row = row_of_start + end - 1, .target = 0});
  return true;
}

// Gives the rows that were planned last their positions and, in pictures, their true tokens and embeddings.
// All of a picture's tokens have the time of its first, and their rows and columns count from there too.
void RoundWriter::add_pictures(const Sequence& sequence) {
  const Seat& seat = sequence.seat;
  StepPlan& plan = steps_.back();
  const int end = seat.length + seat.num_rows;
  const int32_t row_of_start = size_of(plan.tokens) - end;
  const std::vector<int32_t>& text_shifts = sequence.pictured->text_shifts;
  plan.rope_shifts.resize(plan.tokens.size());
  size_t index = seat.first_picture;
  for (int position = seat.length; position < end; ++position) {
    if (index < sequence.media().size() && position == sequence.media()[index].end()) ++index;
    const int32_t row = row_of_start + position;
    const int32_t shift = text_shifts[index];
    const int offset = index < sequence.media().size() ? position - sequence.media()[index].position : -1;
    if (offset < 0) {
      plan.rope_shifts[row] = {{shift, shift, shift}};
      continue;
    }
    const Picture& picture = *seat.pictures[index - seat.first_picture];
    const int32_t back = shift - offset;
    plan.rope_shifts[row] = {
        {back, back + offset / picture.span.columns, back + offset % picture.span.columns}};
    plan.tokens[row] = sequence.reply.prompt()[position];
    plan.embedded_rows.push_back(row);
    const uint16_t* values = &picture.embeddings[static_cast<size_t>(offset) * picture.width];
    plan.embeddings.insert(plan.embeddings.end(), values, values + picture.width);
  }
}

// The scan of a long sequence leaves snapshots as it goes. Where it cannot, the rows end at the first point,
// and the slot is copied afterwards.
void RoundWriter::add_snapshots(Seat& seat) {
  StepPlan& plan = steps_.back();
  const auto first_after = [&](int position) {
    return std::ranges::upper_bound(seat.points, position, {}, &SnapshotPoint::position);
  };
  const std::span points(first_after(seat.length), first_after(seat.length + seat.num_rows));
  const bool is_full = plan.snapshots.size() + points.size() > kMaxStepSnapshots;
  for (SnapshotPoint& point : points) {
    if (is_full && point.kind == SnapshotKind::kPromptEnd) continue;  // too seldom used to be worth a step
    point.slot = cache_.take_snapshot_slot(point.kind);
    if (point.slot == kNoSlot) continue;
    if (is_full || seat.num_rows <= kMaxShortRows) {
      seat.num_rows = point.position - seat.length;
      slot_copies_.emplace_back(seat.lease.slot, point.slot);
      return;
    }
    plan.snapshots.push_back({size_of(plan.sequences), point.position - seat.length, point.slot});
  }
}

void RoundWriter::add_history(const Sequence& sequence) {
  StepPlan& plan = steps_.back();
  plan.history_resets.push_back({.slot = sequence.seat.lease.slot,
                                 .first_token = size_of(plan.history_tokens),
                                 .num_prompt_tokens = sequence.prompt_size(),
                                 .num_output_tokens = size_of(sequence.reply.tokens())});
  for (const auto* tokens : {&sequence.reply.prompt(), &sequence.reply.tokens()}) {
    plan.history_tokens.insert(plan.history_tokens.end(), tokens->begin(), tokens->end());
  }
}

}  // namespace qwick
