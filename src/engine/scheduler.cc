#include "engine/scheduler.h"

#include <spdlog/spdlog.h>

#include <algorithm>

namespace qwick {
namespace {

// Fewer tokens than this are computed twice sooner than waited for.
constexpr int kFewestAwaitedTokens = 64;

// A few steps' work, which is what an edit far back may cost.
int snapshot_interval(const StepLimits& limits) { return std::clamp(4 * limits.max_rows, 256, 8192); }

// However slow the device, prompts get this many rows of a round, and as many more as the replies have.
constexpr int kFewestPacedRows = 32;

bool decodes(const std::unique_ptr<Sequence>& sequence) {
  return sequence->seat.is_decoding && sequence->num_rows_left() > 0;
}

void insert_in_order(auto& sequences, std::unique_ptr<Sequence> sequence) {
  const auto next = std::ranges::upper_bound(sequences, sequence->rank(), {}, &Sequence::rank);
  sequences.insert(next, std::move(sequence));
}

}  // namespace

Scheduler::Scheduler(const MemoryPlan& plan, Clock clock, DecodePicture decode)
    : limits_(plan.limits),
      max_sequences_(plan.max_sequences),
      picture_reach_(2 * (plan.limits.max_rows + plan.max_picture_tokens)),
      clock_(std::move(clock)),
      cache_(plan.cache),
      pictures_(plan.vision.cache_bytes, plan.vision.width, std::move(decode)),
      pacer_(plan.max_pause_seconds),
      speculator_(plan.speculation, plan.limits.has_mtp_layer),
      writer_(plan.limits, cache_) {}

void Scheduler::add(RequestId id, const std::shared_ptr<const Job>& job) {
  auto& queue = job->is_ready() ? waiting_ : set_aside_;
  const std::shared_ptr<PicturedPrompt> pictured = pictures_.read(job->request);
  for (int choice = 0; choice < job->request.num_choices; ++choice) {
    Reply reply(job, choice);
    if (!reply.has_ended())
      queue.push_back(std::make_unique<Sequence>(Sequence{id, std::move(reply), pictured}));
  }
  may_admit_ = true;
}

void Scheduler::cancel(RequestId id, std::optional<int> choice) { end(id, choice, Finish::kCancelled); }

void Scheduler::end(RequestId id, std::optional<int> choice, Finish finish, const std::string& detail) {
  // Returns the range that holds the request's sequences.
  const auto end_in = [&](auto& sequences) {
    const auto first = std::ranges::lower_bound(sequences, id, {}, &Sequence::id);
    auto last = first;
    for (; last != sequences.end() && (*last)->id == id; ++last) {
      if (!choice || *choice == (*last)->reply.choice()) (*last)->reply.end(finish, detail);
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
  drop_failed_pictures();
  if (!reserve_pages()) return {};
  if (std::exchange(may_admit_, false)) admit();
  ask_for_pictures();
  Round round;
  if (!choose_drafts(round.shape)) return {};
  share_rows(round.shape.num_replies);

  writer_.begin(round.shape.num_mtp_steps);
  round.members.reserve(running_.size());
  for (const auto& sequence : running_) {
    writer_.add(*sequence, round);
    if (sequence->pictured) pass_pictures(*sequence);
  }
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
  pacer_.record_round(round.chunks, seconds);
  rounds_.pop_front();
  release_ended();
  return true;
}

EngineLoad Scheduler::load() const {
  EngineLoad load = totals_;
  load.num_running = static_cast<int>(running_.size());
  load.num_waiting = static_cast<int>(waiting_.size() + set_aside_.size());
  load.num_leased_pages = cache_.num_leased_pages();
  load.has_work = !is_idle() && !pictures_.has_unready();
  return load;
}

double Scheduler::slice_seconds() const {
  return pacer_.slice_seconds(std::ranges::any_of(running_, decodes));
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
  ++totals_.num_preemptions;
  running_.back()->seat.lease.is_proven = true;
  release(*running_.back());
  insert_in_order(waiting_, std::move(running_.back()));
  running_.pop_back();
}

// Those that wait for another's prefix keep their places in the batch, and let later ones pass.
void Scheduler::admit() {
  for (int i = 0; i < std::ssize(waiting_) && std::ssize(running_) + i < max_sequences_;) {
    Sequence& sequence = *waiting_[i];
    const Lookup lookup = cache_.look_up(sequence.reusable_tokens(), sequence.owner());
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
    if (leader->owner() != sequence.owner()) continue;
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
  if (is_new) sequence.reply.savings() = {.start_seconds = clock_(), .cached_tokens = lookup.length};
  if (is_new && sequence.reply.choice() == 0 && !sequence.is_scoring()) {
    if (const std::string cause = explain_miss(request, sequence.context(), lookup, cache_); !cause.empty()) {
      spdlog::info("Prefix cache: a prompt of {} tokens resumes at {}, as {}", request.prompt.size(),
                   lookup.length, cause);
    }
  }

  Seat& seat = sequence.seat;
  seat.lease = cache_.open(sequence.context(), lookup, sequence.num_rows_left(), is_new);
  seat.go_back_to(lookup.length);
  pass_pictures(sequence);
  if (!cache_.keeps_prefixes()) return;
  seat.points =
      snapshot_points(request, seat.length, sequence.context_size() - 1, snapshot_interval(limits_));
  if (is_new) add_fork(seat.points, seat.length, fork);
}

// Gives each reply its rows. Returns false if the round is better planned after the one in flight.
bool Scheduler::choose_drafts(RoundShape& shape) {
  shape.num_replies = static_cast<int>(std::ranges::count_if(running_, decodes));
  shape.has_prompts =
      std::ranges::any_of(running_, [](const auto& sequence) { return sequence->num_prompt_rows() > 0; });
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
// shortest first, so that a short one never waits for a long one. Beside replies, they share time in the same
// way.
void Scheduler::share_rows(int num_replies) {
  int rows = limits_.max_rows;
  int logit_rows = limits_.max_logit_rows;
  std::vector<Sequence*> prompts;
  for (const auto& sequence : running_) {
    rows -= sequence->seat.num_rows;
    logit_rows -= sequence->seat.num_rows;
    if (sequence->num_prompt_rows() > 0) prompts.push_back(sequence.get());
  }
  if (prompts.empty()) return;

  const double round_seconds = pacer_.round_seconds(rounds_.empty() ? clock_() - last_finish_seconds_ : 0);
  double seconds = round_seconds;
  int assured_rows = kFewestPacedRows + num_replies;
  const auto grant = [&](Sequence& sequence, int divisor) {
    const int most_logit_rows = ceil_div(logit_rows, divisor);
    const double row_seconds = num_replies > 0 ? pacer_.row_seconds(sequence.seat.length) : 0;
    int& num_rows = sequence.seat.num_rows;
    int count = std::min(sequence.num_prompt_rows() - num_rows, ceil_div(rows, divisor));
    if (row_seconds > 0) {
      const double timely_rows = std::min(seconds / row_seconds / divisor,
                                          pacer_.most_rows(sequence.seat.length, round_seconds) - num_rows);
      count = static_cast<int>(
          std::min<double>(count, std::max<double>(timely_rows, ceil_div(assured_rows, divisor))));
    }
    if (sequence.is_scoring()) {
      count = std::min(count, most_logit_rows);
      logit_rows -= count;
    } else if (num_rows == 0 && count > 0) {  // its last row samples, or is checked
      if (most_logit_rows == 0) return;
      --logit_rows;
    }
    num_rows += count;
    rows -= count;
    seconds -= count * row_seconds;
    assured_rows = std::max(assured_rows - count, 0);
  };
  grant(*prompts.front(), 2);
  std::ranges::stable_sort(prompts, {}, &Sequence::num_rows_left);
  for (Sequence* sequence : prompts) grant(*sequence, 1);
}

// Only the request whose span failed ends. Any other that waited for the same picture tries its own span.
void Scheduler::drop_failed_pictures() {
  std::vector<std::pair<RequestId, std::shared_ptr<Picture>>> failures;
  for (const auto& sequence : running_) {
    auto& held = sequence->seat.pictures;
    const auto failed =
        std::ranges::find_if(held, [](const auto& picture) { return picture->state == Picture::kFailed; });
    if (failed == held.end()) continue;
    if ((*failed)->source == sequence->pictured) failures.emplace_back(sequence->id, *failed);
    release_pictures(sequence->seat, failed - held.begin(), held.size());
  }
  for (const auto& [id, picture] : failures) end(id, {}, picture->failure, picture->detail);
}

// Each sequence gets its next picture before any gets a later one. So all that is held can be used up, and
// whoever finds no room need only wait.
void Scheduler::ask_for_pictures() {
  for (const bool is_needed_first : {true, false}) {
    for (const auto& sequence : running_) {
      if (!sequence->pictured || sequence->reply.has_ended()) continue;
      Seat& seat = sequence->seat;
      for (const MediaSpan& span :
           std::span(sequence->media()).subspan(seat.first_picture + seat.pictures.size())) {
        if (span.position - seat.length > picture_reach_ || (is_needed_first && !seat.pictures.empty()))
          break;
        std::shared_ptr<Picture> picture = pictures_.hold(span, sequence->pictured, is_needed_first);
        if (!picture) return;
        seat.pictures.push_back(std::move(picture));
      }
    }
  }
}

// Lets go of those that end at or before the sequence's length.
void Scheduler::pass_pictures(Sequence& sequence) {
  Seat& seat = sequence.seat;
  const auto ahead = std::span(sequence.media()).subspan(seat.first_picture);
  const size_t num_passed = std::ranges::upper_bound(ahead, seat.length, {}, &MediaSpan::end) - ahead.begin();
  release_pictures(seat, 0, std::min(num_passed, seat.pictures.size()));
  seat.first_picture += static_cast<int>(num_passed);
}

void Scheduler::release_pictures(Seat& seat, size_t first, size_t end) {
  const auto released = std::span(seat.pictures).first(end).subspan(first);
  for (const auto& picture : released) pictures_.release(*picture);
  seat.pictures.erase(seat.pictures.begin() + static_cast<ptrdiff_t>(first),
                      seat.pictures.begin() + static_cast<ptrdiff_t>(end));
}

// Returns how many of its drafts stayed.
int Scheduler::finish_member(const Round::Member& member, std::span<const TokenResult> results) {
  Sequence& sequence = *member.sequence;
  Seat& seat = sequence.seat;
  const int num_drafts = member.drafts.count;
  const auto num_rejected = static_cast<int>(std::ranges::count(results, 0, &TokenResult::stays));
  const int num_accepted = num_drafts - num_rejected;
  if (sequence.pictured) sequence.reply.savings().encoded_media = sequence.pictured->num_encoded;
  for (int i = 0; i < std::ssize(results) - num_rejected && !seat.is_astray; ++i) {
    if (i < num_accepted) ++sequence.reply.savings().accepted_drafts;
    if (i == num_accepted) sequence.reply.savings().rejected_drafts += num_rejected;
    if (results[i].is_finite == 0 && std::exchange(seat.is_finite, false)) ++totals_.num_not_finite;
    if (!member.is_only_checked || !seat.is_finite) seat.is_astray = !sequence.reply.add(results[i]);
  }
  totals_.num_guesses += num_drafts > 0 ? 1 : 0;
  totals_.num_drafts += num_drafts;
  totals_.num_accepted_drafts += num_accepted;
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
  release_pictures(seat, 0, seat.pictures.size());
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
