#include "engine/speculator.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

namespace qwick {
namespace {

// What is assumed until something has been measured.
constexpr double kMtpChance = 0.7;
constexpr std::array kCopyChances = {0.3, 0.5, 0.75, 0.9};
constexpr double kMtpStepCost = 0.15;
constexpr double kDraftRowsCost = 0.12;
constexpr double kDraftRowsCostForEachDoubling = 0.04;

// A sequence's own record soon outweighs everyone's, and that the assumption.
constexpr double kOwnPriorWeight = 4;
constexpr double kCommonPriorWeight = 8;
constexpr double kOwnFading = 0.98;
constexpr double kCommonFading = 0.99;

// The head was trained one token ahead, so its later guesses are poorer than the average says.
constexpr int kMostMtpSteps = 5;
// The device idles while the host plans a round that waited for the last.
constexpr double kWaitingCost = 0.03;

// While MTP does not pay, one draft is tried after this many times its cost: in the end, 0.5% of the time.
constexpr double kLeastPatience = 4;
constexpr double kMostPatience = 200;

// While drafts do pay, an occasional round goes without, to time the next ones against.
constexpr int kNumComparisons = 6;
constexpr int kSettledSamples = 24;
constexpr int kSettledPlainInterval = 64;
constexpr double kLearningRate = 0.3;
constexpr double kLeastCost = 0.01;

size_t class_of(int match_length) {
  return std::min<size_t>(std::bit_width(static_cast<unsigned>(match_length) / 6), kCopyChances.size() - 1);
}

void add_count(int& count) { count = std::min(count + 1, 1 << 20); }

}  // namespace

Speculator::Speculator(const Speculation& speculation, bool has_mtp_layer)
    : speculation_(speculation), has_mtp_layer_(has_mtp_layer), probe_patience_(kLeastPatience) {}

bool Speculator::choose(std::span<DraftCandidate> candidates, bool knows_tokens, bool has_prompts) {
  if (speculation_.method == DraftMethod::kOff || candidates.empty()) return true;
  if (speculation_.method != DraftMethod::kAuto) {
    const bool copies = speculation_.method == DraftMethod::kCopy;
    for (DraftCandidate& candidate : candidates) {
      const int num_guesses = copies ? candidate.history->index.num_guesses() : kMaxDrafts;
      candidate.drafts = {std::min({speculation_.num_drafts, candidate.most_drafts, num_guesses}), copies};
      if (copies && candidate.drafts.count > 0 && !knows_tokens) return false;
    }
    return true;
  }

  const Costs costs = costs_at(static_cast<int>(candidates.size()));
  const int plain_interval = costs.num_samples < kSettledSamples ? kNumComparisons : kSettledPlainInterval;
  const auto any = [&](const auto& member) {
    return std::ranges::any_of(candidates,
                               [&](const auto& each) { return std::invoke(member, each.drafts) > 0; });
  };
  if (has_prompts || rounds_since_plain_ < plain_interval) {
    if (!choose_by_rate(candidates, knows_tokens)) return false;
    if (has_mtp_layer_ && !has_prompts && !any(&Drafts::count) &&
        rounds_since_mtp_ >= probe_patience_ * (costs.mtp_step + costs.draft_rows)) {
      for (DraftCandidate& candidate : candidates) candidate.drafts = {std::min(1, candidate.most_drafts)};
      probe_patience_ = std::min(4 * probe_patience_, kMostPatience);
    }
  }
  add_count(rounds_since_plain_);
  add_count(rounds_since_mtp_);
  if (!has_prompts && !any(&Drafts::count)) rounds_since_plain_ = 0;
  if (any(&Drafts::num_mtp_steps)) rounds_since_mtp_ = 0;
  return true;
}

// A copy's guess is scored whether or not it was drafted, so copies need no probes.
void Speculator::record_tokens(DraftHistory& history, std::span<const TokenId> context) {
  if (speculation_.method != DraftMethod::kAuto && speculation_.method != DraftMethod::kCopy) return;
  CopyIndex& index = history.index;
  if (index.size() == 0) index.extend(context);
  while (index.size() < std::ssize(context)) {
    history.acceptances.mtp.fade(kOwnFading);
    if (index.match_length() > 0) {
      const size_t match_class = class_of(index.match_length());
      const int num_right = index.guess(context, 0) == context[index.size()] ? 1 : 0;
      history.acceptances.copies[match_class].fade(kOwnFading);
      history.acceptances.copies[match_class].add(num_right, 1);
      acceptances_.copies[match_class].fade(kCommonFading);
      acceptances_.copies[match_class].add(num_right, 1);
    }
    index.extend(context.first(index.size() + 1));
  }
}

void Speculator::record_mtp_drafts(DraftHistory& history, int num_drafts, int num_accepted) {
  const int num_tried = std::min(num_accepted + 1, num_drafts);
  history.acceptances.mtp.add(num_accepted, num_tried);
  acceptances_.mtp.fade(std::pow(kCommonFading, num_tried));
  acceptances_.mtp.add(num_accepted, num_tried);
}

void Speculator::record_round(const RoundShape& shape, int num_accepted, double seconds) {
  if (shape.has_prompts) {
    num_comparisons_left_ = 0;
    return;
  }
  if (shape.num_mtp_steps > 0 && num_accepted > shape.num_replies * costs_at(shape.num_replies).of(shape)) {
    probe_patience_ = kLeastPatience;
  }
  if (shape.num_drafts == 0) {
    plain_seconds_ = seconds;
    plain_replies_ = shape.num_replies;
    num_comparisons_left_ = seconds > 0 ? kNumComparisons : 0;
  } else if (num_comparisons_left_ > 0 && shape.num_replies == plain_replies_) {
    --num_comparisons_left_;
    record_time(shape, seconds);
  }
}

// Each cost moves by its part in the error. The error is capped, so that one stalled round teaches little.
void Speculator::record_time(const RoundShape& shape, double seconds) {
  Costs& costs = costs_at(shape.num_replies);
  const double expected = costs.of(shape);
  const double error = std::clamp((seconds / plain_seconds_ - 1) / expected, 0.5, 2.0);
  const double mtp_part = costs.mtp_step * shape.num_mtp_steps / expected;
  costs.mtp_step = std::max(costs.mtp_step * std::pow(error, kLearningRate * mtp_part), kLeastCost);
  costs.draft_rows = std::max(costs.draft_rows * std::pow(error, kLearningRate * (1 - mtp_part)), kLeastCost);
  add_count(costs.num_samples);
}

Speculator::Costs& Speculator::costs_at(int num_replies) {
  const size_t index = std::bit_width(static_cast<unsigned>(num_replies)) - 1;
  while (costs_.size() <= index) {
    const auto doublings = static_cast<double>(costs_.size());
    costs_.push_back({kMtpStepCost, kDraftRowsCost + kDraftRowsCostForEachDoubling * doublings});
  }
  return costs_[index];
}

Speculator::Chances Speculator::chances_of(const DraftCandidate& candidate) const {
  const auto chance = [](const Acceptance& own, const Acceptance& common, double assumed) {
    return own.chance(common.chance(assumed, kCommonPriorWeight), kOwnPriorWeight);
  };
  const Acceptances& own = candidate.history->acceptances;
  const int match_length = candidate.history->index.match_length();
  const double mtp_chance = chance(own.mtp, acceptances_.mtp, kMtpChance);
  Chances chances;
  for (int i = 0; i < candidate.most_drafts; ++i) {
    chances.mtp[i] = (i > 0 ? chances.mtp[i - 1] : 1) * mtp_chance;
    if (i >= candidate.history->index.num_guesses()) continue;
    const size_t match_class = class_of(match_length + i);
    chances.copies[i] =
        (i > 0 ? chances.copies[i - 1] : 1) *
        chance(own.copies[match_class], acceptances_.copies[match_class], kCopyChances[match_class]);
  }
  return chances;
}

bool Speculator::choose_by_rate(std::span<DraftCandidate> candidates, bool knows_tokens) {
  const int num_replies = static_cast<int>(candidates.size());
  chances_.clear();
  for (const DraftCandidate& candidate : candidates) chances_.push_back(chances_of(candidate));
  std::vector<Drafts> best;
  const double rate = find_best(num_replies, knows_tokens, best);
  if (!knows_tokens &&
      std::ranges::any_of(chances_, [](const Chances& each) { return each.copies[0] > 0; })) {
    std::vector<Drafts> with_copies;
    if (find_best(num_replies, true, with_copies) > rate * (1 + kWaitingCost)) return false;
  }
  for (int i = 0; i < num_replies; ++i) candidates[i].drafts = best[i];
  return true;
}

// Returns the tokens expected for the time of a plain round. A draft is worth its row if its chance is more
// than that row's time would yield at the best rate so far; the MTP steps are shared, so each number is
// tried.
double Speculator::find_best(int num_replies, bool may_copy, std::vector<Drafts>& best) {
  const Costs costs = costs_at(num_replies);
  best.assign(num_replies, {});
  double best_rate = num_replies;
  std::vector<Drafts> trial(num_replies);
  const auto improves = [&](int num_mtp_steps) {
    const double price = best_rate * costs.draft_rows / num_replies;
    const auto profit = [&](std::span<const double> chances) {
      std::pair<double, int> sum;
      for (; sum.second < std::ssize(chances) && chances[sum.second] > price; ++sum.second) {
        sum.first += chances[sum.second] - price;
      }
      return sum;
    };
    RoundShape shape{.num_replies = num_replies};
    double num_tokens = num_replies;
    for (int i = 0; i < num_replies; ++i) {
      const auto by_mtp = profit(std::span(chances_[i].mtp).first(num_mtp_steps));
      const auto by_copy = profit(std::span(chances_[i].copies).first(may_copy ? kMaxDrafts : 0));
      const auto [gain, count] = std::max(by_mtp, by_copy);
      trial[i] = {count, by_copy > by_mtp};
      num_tokens += gain + count * price;
      shape.num_drafts += count;
      shape.num_mtp_steps = std::max(shape.num_mtp_steps, trial[i].num_mtp_steps());
    }
    const double rate = num_tokens / (1 + costs.of(shape));
    if (rate <= best_rate) return false;
    best_rate = rate;
    best = trial;
    return true;
  };
  for (int num_mtp_steps = 0; num_mtp_steps <= (has_mtp_layer_ ? kMostMtpSteps : 0); ++num_mtp_steps) {
    // A better rate raises the price, which may leave some rows out.
    if (improves(num_mtp_steps)) improves(num_mtp_steps);
  }
  return best_rate;
}

}  // namespace qwick
