#include "engine/scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <chrono>

namespace qwick {
namespace {

// Fewer tokens than this are computed twice sooner than waited for.
constexpr int kFewestAwaitedTokens = 64;

// A few steps' work, which is what an edit far back may cost.
int snapshot_interval(const StepLimits& limits) { return std::clamp(4 * limits.max_rows, 256, 8192); }

double steady_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void insert_in_order(auto& sequences, std::unique_ptr<Sequence> sequence) {
  const auto next = std::ranges::upper_bound(sequences, sequence->rank(), {}, &Sequence::rank);
  sequences.insert(next, std::move(sequence));
}

}  // namespace

Scheduler::Scheduler(const MemoryPlan& plan, std::function<double()> clock)
    : limits_(plan.limits),
      max_sequences_(plan.max_sequences),
      clock_(clock ? std::move(clock) : steady_seconds),
      cache_(plan.cache),
      speculator_(plan.speculation, plan.limits.has_mtp_layer),
      writer_(plan.limits, cache_) {}

void Scheduler::add(RequestId id, const std::shared_ptr<const Job>& job) {
  auto& queue = job->is_ready() ? waiting_ : set_aside_;
  for (int choice = 0; choice < job->request.num_choices; ++choice) {
    Reply reply(job, choice);
    if (!reply.has_ended()) queue.push_back(std::make_unique<Sequence>(Sequence{id, std::move(reply)}));
  }
  may_admit_ = true;
}

void Scheduler::cancel(RequestId id, std::optional<int> choice) {
  // Returns the range that holds the request's sequences.
  const auto end_in = [&](auto& sequences) {
    const auto first = std::ranges::lower_bound(sequences, id, {}, &Sequence::id);
    auto last = first;
    for (; last != sequences.end() && (*last)->id == id; ++last) {
      if (!choice || *choice == (*last)->reply.choice()) (*last)->reply.end(Finish::kCancelled);
    }
    return std::pair(first, last);
  };
  if (const auto [first, last] = end_in(running_); first != last) release_ended();
  const auto has_ended = [](const auto& sequence) { return sequence->reply.has_ended(); };
  for (auto* queue : {&waiting_, &set_aside_}) {
    const auto [first, last] = end_in(*queue);
    queue->erase(std::remove_if(first, last, has_ended), last);
  }
  may_admit_ = true;
}

void Scheduler::take_ready_requests() {
  for (auto& sequence : set_aside_) {
    if (sequence->reply.job().is_ready()) insert_in_order(waiting_, std::move(sequence));
  }
  std::erase(set_aside_, nullptr);
  may_admit_ = true;
}

void Scheduler::fail_all(const std::string& message) {
  for (const auto& sequence : running_) sequence->reply.end(Finish::kError, message);
  for (auto* queue : {&waiting_, &set_aside_}) {
    for (const auto& sequence : *queue) sequence->reply.end(Finish::kError, message);
    queue->clear();
  }
  release_ended();
}

std::span<const StepPlan> Scheduler::plan_round() {
  if (!reserve_pages()) return {};
  if (std::exchange(may_admit_, false)) admit();
  Round round;
  if (!choose_drafts(round.shape)) return {};
  share_rows();

  writer_.begin(round.shape.num_mtp_steps);
  round.members.reserve(running_.size());
  for (const auto& sequence : running_) writer_.add(*sequence, round);
  if (round.members.empty()) return {};
  round.start_seconds = clock_();
  rounds_.push_back(std::move(round));
  return writer_.end();
}

bool Scheduler::finish_step(std::span<const TokenResult> results) {
  Round& round = rounds_.front();
  if (const int depth = round.num_finished_steps++; depth < round.shape.num_mtp_steps) {
    auto result = results.begin();
    for (Round::Member& member : round.members) {
      if (depth < member.drafts.num_mtp_steps()) member.drafted[depth] = (result++)->token;
    }
    return false;
  }
  const double now = clock_();
  const double seconds = now - std::max(round.start_seconds, std::exchange(last_finish_seconds_, now));
  int num_accepted = 0;
  for (const Round::Member& member : round.members) {
    num_accepted += finish_member(member, results.first(member.num_logit_rows));
    results = results.subspan(member.num_logit_rows);
  }
  speculator_.record_round(round.shape, num_accepted, seconds);
  rounds_.pop_front();
  release_ended();
  return true;
}

bool Scheduler::may_mask() const {
  return std::ranges::any_of(rounds_.back().members, [&](const Round::Member& member) {
    const Sequence& sequence = *member.sequence;
    return sequence.seat.is_decoding && sequence.reply.may_mask(sequence.seat.num_rounds * (kMaxDrafts + 1));
  });
}

bool Scheduler::has_steps_before_last() const {
  return rounds_.size() > 1 || rounds_.front().num_finished_steps < rounds_.front().shape.num_mtp_steps;
}

const TokenMasks& Scheduler::make_masks(const StepPlan& plan) {
  masks_.logit_rows.clear();
  masks_.words.clear();
  int end = 0;
  for (const Round::Member& member : rounds_.back().members) {
    end += member.num_logit_rows;
    Sequence& sequence = *member.sequence;
    if (!sequence.seat.is_decoding || sequence.seat.is_astray) continue;
    const int first = end - member.drafts.count - 1;
    const std::span<const TokenId> drafts =
        member.drafts.are_copied ? std::span(plan.tokens).subspan(plan.logit_rows[first].row + 1)
                                 : std::span<const TokenId>(member.drafted);
    sequence.reply.add_masks(drafts.first(member.drafts.count), first, masks_);
  }
  return masks_;
}

// Gives each reply room for its next row. A sequence cannot be preempted while a round names it, so a
// shortage first lets that round finish, which may itself free some pages.
bool Scheduler::reserve_pages() {
  for (size_t i = 0; i < running_.size();) {
    Sequence& sequence = *running_[i];
    if (cache_.grow(sequence.seat.lease, sequence.seat.length + sequence.num_rows_left())) {
      ++i;
    } else if (rounds_.empty()) {
      preempt_youngest();
    } else {
      return false;
    }
  }
  return true;
}

void Scheduler::preempt_youngest() {
  running_.back()->seat.lease.is_proven = true;
  release(*running_.back());
  insert_in_order(waiting_, std::move(running_.back()));
  running_.pop_back();
}

// Those that wait for another's prefix keep their places in the batch, and let later ones pass.
void Scheduler::admit() {
  for (int i = 0; i < std::ssize(waiting_) && std::ssize(running_) + i < max_sequences_;) {
    Sequence& sequence = *waiting_[i];
    const Lookup lookup = cache_.look_up(sequence.reusable_tokens());
    // A conversation's next turn parts from the last reply, and nothing will come that way again.
    int fork = lookup.is_next_turn ? 0 : lookup.num_matched;
    if (cache_.keeps_prefixes() && follows_another(sequence, lookup.length, fork)) {
      ++i;
      continue;
    }
    // A spare page for each that runs, or the newcomer would be preempted as soon as one of them grew.
    if (!cache_.has_room(lookup, sequence.num_rows_left(), static_cast<int>(running_.size()))) return;
    start(sequence, lookup, fork);
    insert_in_order(running_, std::move(waiting_[i]));
    waiting_.erase(waiting_.begin() + i);
  }
}

// Whether a running sequence is about to cache much more of this one's tokens, which it is asked to do if it
// still can. Raises `fork` to where the two part.
bool Scheduler::follows_another(const Sequence& sequence, int resume_length, int& fork) {
  const std::span<const TokenId> tokens = sequence.reusable_tokens();
  const int shortest = resume_length + kFewestAwaitedTokens;
  if (std::ssize(tokens) < shortest) return false;
  for (const auto& leader : running_) {
    Seat& seat = leader->seat;
    if (leader->reply.has_ended()) {  // only a round in flight keeps it from the cache
      const std::span<const TokenId> finished = leader->finished_tokens();
      if (std::ssize(finished) >= shortest && common_length(tokens, finished) == std::ssize(finished))
        return true;
    }
    if (seat.is_decoding && seat.points.empty()) continue;
    const int length = common_length(tokens, leader->context().first(leader->context_size() - 1));
    if (length < shortest) continue;
    fork = std::max(fork, length);
    if (length > (cache_.has_state() ? seat.length : seat.checked_length)) add_fork(seat.points, 0, length);
    const auto is_useful = [&](const SnapshotPoint& point) {
      return point.position >= shortest && point.position <= length;
    };
    if (std::ranges::any_of(seat.points, is_useful)) return true;
  }
  return false;
}

void Scheduler::start(Sequence& sequence, const Lookup& lookup, int fork) {
  const Request& request = sequence.reply.job().request;
  const bool is_new = std::exchange(sequence.is_new, false);
  if (is_new) sequence.reply.savings().cached_tokens = lookup.length;
  if (is_new && sequence.reply.choice() == 0 && !sequence.is_scoring()) {
    if (const std::string cause = explain_miss(request, lookup, cache_); !cause.empty()) {
      spdlog::info("Prefix cache: a prompt of {} tokens resumes at {}, as {}", request.prompt.size(),
                   lookup.length, cause);
    }
  }

  Seat& seat = sequence.seat;
  seat.lease = cache_.open(sequence.context(), lookup, sequence.num_rows_left(), is_new);
  seat.go_back_to(lookup.length);
  if (!cache_.keeps_prefixes()) return;
  seat.points =
      snapshot_points(request, seat.length, sequence.context_size() - 1, snapshot_interval(limits_));
  if (is_new) add_fork(seat.points, seat.length, fork);
}

// Gives each reply its rows. Returns false if the round is better planned after the one in flight.
bool Scheduler::choose_drafts(RoundShape& shape) {
  const auto decodes = [](const auto& sequence) {
    return sequence->seat.is_decoding && sequence->num_rows_left() > 0;
  };
  shape.num_replies = static_cast<int>(std::ranges::count_if(running_, decodes));
  shape.has_prompts = std::ranges::any_of(running_, [](const auto& sequence) {
    return !sequence->seat.is_decoding && sequence->num_rows_left() > 0;
  });
  const int num_running = static_cast<int>(running_.size());
  const int spare_rows = std::min((limits_.max_rows - num_running) / (shape.has_prompts ? 2 : 1),
                                  limits_.max_logit_rows - num_running);
  const int most_drafts = std::min(kMaxDrafts, spare_rows / std::max(shape.num_replies, 1));

  bool knows_tokens = true;
  candidates_.clear();
  for (const auto& sequence : running_) {
    if (!decodes(sequence)) continue;
    candidates_.push_back(
        {&sequence->draft_history, std::min(most_drafts, sequence->num_rows_allowed() - 1)});
    knows_tokens = knows_tokens && sequence->seat.num_rounds == 0;
  }
  if (!speculator_.choose(candidates_, knows_tokens, shape.has_prompts)) return false;

  auto candidate = candidates_.begin();
  for (const auto& sequence : running_) {
    Seat& seat = sequence->seat;
    seat.num_rows = 0;
    seat.drafts = {};
    if (!decodes(sequence)) continue;
    seat.drafts = (candidate++)->drafts;
    if (!cache_.grow(seat.lease, seat.length + 1 + seat.drafts.count)) seat.drafts = {};
    seat.num_rows = 1 + seat.drafts.count;
    shape.num_drafts += seat.drafts.count;
    shape.num_mtp_steps = std::max(shape.num_mtp_steps, seat.drafts.num_mtp_steps());
  }
  return true;
}

// Half of what the replies leave goes to the oldest prompt, so that none starves, and the rest to the
// shortest first, so that a short one never waits for a long one.
void Scheduler::share_rows() {
  int rows = limits_.max_rows;
  int logit_rows = limits_.max_logit_rows;
  std::vector<Sequence*> prompts;
  for (const auto& sequence : running_) {
    rows -= sequence->seat.num_rows;
    logit_rows -= sequence->seat.num_rows;
    if (!sequence->seat.is_decoding && sequence->num_rows_left() > 0) prompts.push_back(sequence.get());
  }
  if (prompts.empty()) return;

  const auto grant = [&](Sequence& sequence, int most_rows, int most_logit_rows) {
    int& num_rows = sequence.seat.num_rows;
    int count = std::min(sequence.num_rows_left() - num_rows, most_rows);
    if (sequence.is_scoring()) {
      count = std::min(count, most_logit_rows);
      logit_rows -= count;
    } else if (num_rows == 0 && count > 0) {  // its last row samples, or is checked
      if (most_logit_rows == 0) return;
      --logit_rows;
    }
    num_rows += count;
    rows -= count;
  };
  grant(*prompts.front(), ceil_div(rows, 2), ceil_div(logit_rows, 2));
  std::ranges::stable_sort(prompts, {}, &Sequence::num_rows_left);
  for (Sequence* sequence : prompts) grant(*sequence, rows, logit_rows);
}

// Returns how many of its drafts stayed.
int Scheduler::finish_member(const Round::Member& member, std::span<const TokenResult> results) {
  Sequence& sequence = *member.sequence;
  Seat& seat = sequence.seat;
  const int num_drafts = member.drafts.count;
  const auto num_rejected = static_cast<int>(std::ranges::count(results, 0, &TokenResult::stays));
  const int num_accepted = num_drafts - num_rejected;
  for (int i = 0; i < std::ssize(results) - num_rejected && !seat.is_astray; ++i) {
    if (i < num_accepted) ++sequence.reply.savings().accepted_drafts;
    if (i == num_accepted) sequence.reply.savings().rejected_drafts += num_rejected;
    if (results[i].is_finite == 0) seat.is_finite = false;
    if (!member.is_only_checked || !seat.is_finite) seat.is_astray = !sequence.reply.add(results[i]);
  }
  --seat.num_rounds;
  seat.length -= num_rejected;
  seat.checked_length += member.num_rows - num_rejected;

  if (sequence.update_context() && !sequence.reply.has_ended()) {
    speculator_.record_tokens(sequence.draft_history, sequence.context());
  }
  if (member.drafts.num_mtp_steps() > 0) {
    speculator_.record_mtp_drafts(sequence.draft_history, num_drafts, num_accepted);
  }
  if (seat.is_finite) keep_snapshots(sequence);
  if (seat.is_astray && seat.num_rounds == 0) seat.go_back_to(sequence.context_size() - 1);
  return num_accepted;
}

void Scheduler::keep_snapshots(Sequence& sequence) {
  Seat& seat = sequence.seat;
  const auto end = std::ranges::upper_bound(seat.points, seat.checked_length, {}, &SnapshotPoint::position);
  for (const SnapshotPoint& point : std::span(seat.points.begin(), end)) {
    if (point.slot != kNoSlot || !cache_.has_state()) {
      cache_.keep(seat.lease, sequence.context().first(point.position), point.kind, point.slot);
    }
    may_admit_ = true;
  }
  seat.points.erase(seat.points.begin(), end);
}

void Scheduler::release(Sequence& sequence) {
  Seat& seat = sequence.seat;
  for (const SnapshotPoint& point : seat.points) {
    if (point.slot != kNoSlot) cache_.give_back(point.slot);
  }
  cache_.close(seat.lease, sequence.finished_tokens());
  seat = {};
  may_admit_ = true;
}

void Scheduler::release_ended() {
  std::erase_if(running_, [&](const auto& sequence) {
    if (!sequence->reply.has_ended() || sequence->seat.num_rounds > 0) return false;
    release(*sequence);
    return true;
  });
}

}  // namespace qwick
