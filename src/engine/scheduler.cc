#include "engine/scheduler.h"

#include <algorithm>

namespace qwick {

struct Scheduler::Sequence {
  RequestId id = 0;
  Reply reply;

  int32_t slot = 0;
  int length = 0;            // tokens in the slot once the steps in flight have run
  bool is_decoding = false;  // it has sampled in this slot
  int num_steps = 0;         // in flight that name it
  int num_scores = 0;        // planned so far, in any slot
  int num_samples = 0;       // likewise, so the reply may not have the last yet
  int num_rows = 0;          // in the step being planned

  int prompt_size() const { return static_cast<int>(reply.prompt().size()); }
  bool is_scoring() const { return num_scores < reply.num_scores(); }

  // The rows between here and its next sample or, if it only scores, its last score.
  int num_rows_left() const {
    const int max_tokens = reply.job().max_tokens;
    if (reply.has_ended()) return 0;
    if (max_tokens == 0) return reply.num_scores() - length;
    return num_samples < max_tokens ? prompt_size() + num_samples - length : 0;
  }

  TokenId token_at(int position) const {
    if (position < prompt_size()) return reply.prompt()[position];
    const size_t index = position - prompt_size();
    return index < reply.tokens().size() ? reply.tokens()[index] : kLastSampled;
  }
};

Scheduler::Scheduler(const StepLimits& limits, int num_pages)
    : limits_(limits), space_(limits.num_slots, num_pages) {}

Scheduler::~Scheduler() = default;

void Scheduler::add(RequestId id, const std::shared_ptr<const Job>& job) {
  for (int choice = 0; choice < job->request.num_choices; ++choice) {
    Reply reply(job, choice);
    if (!reply.has_ended()) waiting_.push_back(std::make_unique<Sequence>(Sequence{id, std::move(reply)}));
  }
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
  const auto [first, last] = end_in(waiting_);
  const auto has_ended = [](const auto& sequence) { return sequence->reply.has_ended(); };
  waiting_.erase(std::remove_if(first, last, has_ended), last);
}

void Scheduler::fail_all(const std::string& message) {
  for (const auto& sequence : running_) sequence->reply.end(Finish::kError, message);
  for (const auto& sequence : waiting_) sequence->reply.end(Finish::kError, message);
  waiting_.clear();
  release_ended();
}

const StepPlan* Scheduler::plan_step() {
  if (!reserve_pages()) return nullptr;
  admit();
  share_rows();

  plan_.sequences.clear();
  plan_.tokens.clear();
  plan_.pages.clear();
  plan_.logit_rows.clear();
  plan_.biases.clear();
  plan_.history_resets.clear();
  plan_.history_tokens.clear();
  StepInFlight step;
  step.sequences.reserve(running_.size());
  step.logit_rows.reserve(running_.size());
  for (const auto& sequence : running_) plan_rows(*sequence, step);
  if (step.sequences.empty()) return nullptr;
  steps_.push_back(std::move(step));
  return &plan_;
}

void Scheduler::finish_step(std::span<const TokenResult> results) {
  const StepInFlight& step = steps_.front();
  for (size_t i = 0; i < results.size(); ++i) step.logit_rows[i]->reply.add(results[i]);
  for (Sequence* sequence : step.sequences) --sequence->num_steps;
  steps_.pop_front();
  release_ended();
}

// Gives each reply room for its next row. Pages cannot be taken from a step in flight, so a shortage first
// lets that step finish, which may itself free some.
bool Scheduler::reserve_pages() {
  for (size_t i = 0; i < running_.size();) {
    const Sequence& sequence = *running_[i];
    if (space_.grow(sequence.slot, sequence.length + sequence.num_rows_left())) {
      ++i;
    } else if (steps_.empty()) {
      preempt_youngest();
    } else {
      return false;
    }
  }
  return true;
}

void Scheduler::preempt_youngest() {
  Sequence& sequence = *running_.back();
  space_.close(sequence.slot);
  sequence.length = 0;
  sequence.is_decoding = false;
  waiting_.push_front(std::move(running_.back()));
  running_.pop_back();
}

void Scheduler::admit() {
  while (!waiting_.empty()) {
    Sequence& sequence = *waiting_.front();
    // A spare page for each that runs, or the newcomer would be preempted as soon as one of them grew.
    const std::optional<int32_t> slot =
        space_.open(sequence.num_rows_left(), static_cast<int>(running_.size()));
    if (!slot) return;
    sequence.slot = *slot;
    running_.push_back(std::move(waiting_.front()));
    waiting_.pop_front();
  }
}

// Each reply gets its row. Half of what is left goes to the oldest prompt, so that none starves, and the rest
// to the shortest first, so that a short one never waits for a long one.
void Scheduler::share_rows() {
  int rows = limits_.max_rows;
  int logit_rows = limits_.max_logit_rows;
  std::vector<Sequence*> prompts;
  for (const auto& sequence : running_) {
    sequence->num_rows = sequence->is_decoding ? sequence->num_rows_left() : 0;
    rows -= sequence->num_rows;
    logit_rows -= sequence->num_rows;
    if (sequence->num_rows < sequence->num_rows_left()) prompts.push_back(sequence.get());
  }
  if (prompts.empty()) return;

  const auto grant = [&](Sequence& sequence, int most_rows, int most_logit_rows) {
    const int wanted = sequence.num_rows_left() - sequence.num_rows;
    int count = std::min(wanted, most_rows);
    if (sequence.is_scoring()) {
      count = std::min(count, most_logit_rows);
      logit_rows -= count;
    } else if (count > 0 && count == wanted) {  // its last row samples
      most_logit_rows > 0 ? --logit_rows : --count;
    }
    sequence.num_rows += count;
    rows -= count;
  };
  grant(*prompts.front(), ceil_div(rows, 2), ceil_div(logit_rows, 2));
  std::ranges::stable_sort(prompts, {}, &Sequence::num_rows_left);
  for (Sequence* sequence : prompts) grant(*sequence, rows, logit_rows);
}

void Scheduler::plan_rows(Sequence& sequence, StepInFlight& step) {
  if (sequence.num_rows == 0) return;
  const Job& job = sequence.reply.job();
  bool samples = job.max_tokens > 0 && sequence.num_rows == sequence.num_rows_left();
  if (samples && !sequence.is_decoding && job.request.sampling.has_penalties()) {
    // A step brings a bounded amount of history, so this one's last row may have to wait for the next.
    const auto num_history = std::ssize(plan_.history_tokens) + sequence.length + sequence.num_rows;
    if (num_history > int64_t{limits_.max_length} + limits_.max_rows) {
      samples = false;
      if (--sequence.num_rows == 0) return;
    }
  }

  const int begin = sequence.length;
  const int end = begin + sequence.num_rows;
  const auto first_row = static_cast<int32_t>(plan_.tokens.size());
  plan_.sequences.push_back({.slot = sequence.slot,
                             .first_row = first_row,
                             .num_rows = sequence.num_rows,
                             .starts = begin == 0 ? 1 : 0,
                             .confirmed_length = begin,
                             .max_length = end});
  for (int position = begin; position < end; ++position) plan_.tokens.push_back(sequence.token_at(position));
  for (int index = pages_for(begin); index < pages_for(end); ++index) {
    plan_.pages.push_back({sequence.slot, index, space_.pages(sequence.slot)[index]});
  }
  for (; sequence.is_scoring() && sequence.num_scores < end; ++sequence.num_scores) {
    plan_.logit_rows.push_back({.row = first_row + sequence.num_scores - begin,
                                .target = sequence.token_at(sequence.num_scores + 1),
                                .num_top_logprobs = job.request.num_top_prompt_logprobs.value_or(0)});
    step.logit_rows.push_back(&sequence);
  }
  if (samples) plan_sample(sequence, step);
  sequence.length = end;
  ++sequence.num_steps;
  step.sequences.push_back(&sequence);
}

// Samples from the row that was planned last.
void Scheduler::plan_sample(Sequence& sequence, StepInFlight& step) {
  const Reply& reply = sequence.reply;
  const Request& request = reply.job().request;
  if (!sequence.is_decoding && request.sampling.has_penalties()) {
    std::vector<TokenId>& history = plan_.history_tokens;
    plan_.history_resets.push_back({.slot = sequence.slot,
                                    .first_token = static_cast<int32_t>(history.size()),
                                    .num_prompt_tokens = sequence.prompt_size(),
                                    .num_output_tokens = sequence.num_samples});
    history.insert(history.end(), reply.prompt().begin(), reply.prompt().end());
    history.insert(history.end(), reply.tokens().begin(), reply.tokens().end());
  }

  LogitRow row{.row = static_cast<int32_t>(plan_.tokens.size()) - 1,
               .num_top_logprobs = request.num_top_logprobs.value_or(-1),
               .first_bias = static_cast<int32_t>(plan_.biases.size()),
               .num_biases = static_cast<int32_t>(request.logit_biases.size()),
               .sampling = request.sampling};
  row.sampling.seed = random_bits(request.sampling.seed, reply.choice());
  plan_.logit_rows.push_back(row);
  plan_.biases.insert(plan_.biases.end(), request.logit_biases.begin(), request.logit_biases.end());
  step.logit_rows.push_back(&sequence);
  sequence.is_decoding = true;
  ++sequence.num_samples;
}

void Scheduler::release_ended() {
  std::erase_if(running_, [&](const auto& sequence) {
    if (!sequence->reply.has_ended() || sequence->num_steps > 0) return false;
    space_.close(sequence->slot);
    return true;
  });
}

}  // namespace qwick
