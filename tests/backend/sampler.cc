#include "tests/backend/sampler.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "tests/backend/models.h"

namespace qwick::checks {
namespace {

constexpr int kMaxLength = 256;

std::string describe(const Draw& draw) {
  const Sampling& s = draw.sampling;
  return fmt::format(
      "slot {} T={} k={} p={} min_p={} penalties={},{},{} biases={} top={} target={} masked={}", draw.slot,
      s.temperature, s.top_k, s.top_p, s.min_p, s.presence_penalty, s.frequency_penalty, s.repetition_penalty,
      draw.biases.size(), draw.num_top_logprobs, draw.target, !draw.mask.empty());
}

// Returns what is wrong, if anything.
std::string check_logprobs(const Draw& draw, const TokenResult& result) {
  const std::vector<double> logprobs = log_softmax(draw.logits);
  // An FP32 sum over the vocabulary, and the rounding of the difference.
  const auto is_near = [](double actual, double exact) {
    return std::abs(actual - exact) <= 1e-4 + 1e-6 * std::abs(exact);
  };
  if (!is_near(result.logprob, logprobs[result.token])) {
    return fmt::format("logprob {} for {}", result.logprob, logprobs[result.token]);
  }
  std::vector<float> largest(draw.num_top_logprobs);
  std::ranges::partial_sort_copy(draw.logits, largest, std::greater{});
  std::set<TokenId> listed;
  for (int i = 0; i < draw.num_top_logprobs; ++i) {
    const TokenId token = result.top_tokens[i];
    const bool is_new = token >= 0 && token < std::ssize(logprobs) && listed.insert(token).second;
    if (!is_new || draw.logits[token] != largest[i] || !is_near(result.top_logprobs[i], logprobs[token])) {
      return fmt::format("top token {} is {}, with logprob {}", i, token, result.top_logprobs[i]);
    }
  }
  return {};
}

std::string check_result(const Draw& draw, const TokenResult& result, const History& history, int position) {
  if (result.token < 0 || result.token >= std::ssize(draw.logits))
    return fmt::format("token {}", result.token);
  const bool is_finite = std::ranges::all_of(draw.logits, [](float logit) { return std::isfinite(logit); });
  if ((result.is_finite != 0) != is_finite) return fmt::format("is_finite is {}", result.is_finite);
  if (!is_finite) return {};
  const std::vector<TokenId> allowed =
      draw.target == kSample
          ? allowed_draws(draw.logits, draw.sampling, draw.biases, draw.mask, history, position)
          : std::vector{draw.target};
  if (std::ranges::count(allowed, result.token) == 0) {
    const auto rank = [&](TokenId token) {
      return std::ranges::count_if(draw.logits, [&](float logit) { return logit > draw.logits[token]; });
    };
    return fmt::format("token {} (rank {}) for {} (rank {})", result.token, rank(result.token), allowed[0],
                       rank(allowed[0]));
  }
  return draw.num_top_logprobs < 0 ? "" : check_logprobs(draw, result);
}

// The bits past the last token are set, and must not count.
TokenMasks masks_of(const std::vector<Draw>& draws) {
  TokenMasks masks;
  for (int i = 0; i < std::ssize(draws); ++i) {
    const std::vector<bool>& mask = draws[i].mask;
    if (mask.empty()) continue;
    masks.logit_rows.push_back(i);
    const size_t first_word = masks.words.size();
    masks.words.resize(first_word + ceil_div<size_t>(mask.size(), 32), ~0U);
    for (size_t token = 0; token < mask.size(); ++token) {
      if (!mask[token]) masks.words[first_word + token / 32] &= ~(1U << token % 32);
    }
  }
  return masks;
}

// The likeliest token but one, so that it shows if it is counted.
TokenId runner_up(std::vector<float> logits, TokenId winner) {
  logits[winner] = -INFINITY;
  return std::ranges::max_element(logits) - logits.begin();
}

}  // namespace

Sampler::Sampler(Rig& rig, Verdict& verdict, int num_slots)
    : rig_(rig),
      verdict_(verdict),
      planner_(num_slots, num_slots * kMaxLength / kPageTokens, kMaxLength),
      histories_(num_slots),
      drafts_(num_slots) {}

void Sampler::restart(int slot, History history) {
  histories_[slot] = std::move(history);
  restarted_.insert(slot);
}

std::vector<TokenResult> Sampler::step(const std::vector<Draw>& draws, int draft_depth) {
  StepPlan plan = plan_step(draws, draft_depth);
  const std::vector<Context> contexts = fill_drafts(draws, plan);
  Table logits;
  for (const Draw& draw : draws) logits.append({static_cast<int>(draw.logits.size()), draw.logits});
  rig_.begin(plan);
  rig_.write(logits, rig_.logits());
  std::vector<TokenResult> results = rig_.finish(masks_of(draws));
  if (results.size() != draws.size()) throw std::runtime_error("the number of results is wrong");

  std::vector<bool> stays(draws.size(), true);
  for (size_t i = 1; i < draws.size(); ++i) {
    if (draws[i].guess == Guess::kNone) continue;
    stays[i] = stays[i - 1] && results[i - 1].token == contexts[i].history.output.back();
  }
  std::vector<std::string> faults(draws.size());
  parallel_for(draws.size(), [&](int i) {
    if ((results[i].stays != 0) != stays[i]) {
      faults[i] = fmt::format("stays is {}", results[i].stays);
    } else if (stays[i] || results[i].token < 0 || results[i].token >= logits.columns) {
      faults[i] = check_result(draws[i], results[i], contexts[i].history, contexts[i].position);
    }
  });
  for (size_t i = 0; i < draws.size(); ++i) {
    const int slot = draws[i].slot;
    if (!faults[i].empty()) {
      verdict_.fail(fmt::format("step {} (draft depth {}) row {}", num_steps_, draft_depth, i),
                    faults[i] + " with " + describe(draws[i]));
    }
    if (draft_depth >= 0) {
      drafts_[slot][draft_depth] = results[i].token;
    } else if (!stays[i]) {
      planner_.reject(slot, 1);
    } else if (draws[i].target == kSample) {
      histories_[slot].output.push_back(results[i].token);
    }
  }
  ++num_steps_;
  return results;
}

StepPlan Sampler::plan_step(const std::vector<Draw>& draws, int draft_depth) {
  Step step;
  std::vector<int> rows;
  int num_rows = 0;
  for (const Draw& draw : draws) {
    if (step.empty() || step.back().slot != draw.slot) {
      // Odd slots bring a row whose logits are not wanted, so that rows and logit rows differ.
      const bool has_room =
          draft_depth < 0 && std::ranges::count(draws, draw.slot, &Draw::slot) != kMaxShortRows;
      step.push_back({.slot = draw.slot,
                      .num_rows = has_room ? draw.slot % 2 : 0,
                      .starts = restarted_.erase(draw.slot) > 0 || planner_.length(draw.slot) == 0,
                      .draft_depth = draft_depth});
      num_rows += step.back().num_rows;
    }
    ++step.back().num_rows;
    if (draw.guess != Guess::kNone) ++step.back().num_drafts;
    rows.push_back(num_rows++);
  }
  StepPlan plan = planner_.plan(step);
  for (size_t i = 0; i < draws.size(); ++i) {
    const Draw& draw = draws[i];
    plan.logit_rows.push_back({rows[i], draw.target, draw.num_top_logprobs,
                               static_cast<int32_t>(plan.biases.size()),
                               static_cast<int32_t>(draw.biases.size()), draw.sampling});
    plan.biases.insert(plan.biases.end(), draw.biases.begin(), draw.biases.end());
    const bool is_first =
        std::ranges::find(step, draw.slot, &Turn::slot)->starts && draw.guess == Guess::kNone;
    if (is_first && draw.target == kSample && draw.sampling.has_penalties()) reset_history(draw.slot, plan);
  }
  return plan;
}

std::vector<Sampler::Context> Sampler::fill_drafts(const std::vector<Draw>& draws, StepPlan& plan) const {
  std::vector<Context> contexts;
  for (size_t i = 0; i < draws.size(); ++i) {
    const Draw& draw = draws[i];
    const auto& drafts = drafts_[draw.slot];
    const StepSequence& sequence = *std::ranges::find(plan.sequences, draw.slot, &StepSequence::slot);
    const int rows_to_end = sequence.first_row + sequence.num_rows - plan.logit_rows[i].row;
    TokenId& token = plan.tokens[plan.logit_rows[i].row];
    Context context{histories_[draw.slot], planner_.length(draw.slot) - rows_to_end};
    std::vector<TokenId>& output = context.history.output;
    if (const int depth = plan.draft_depth; depth >= 0) {
      token = depth == 0 ? kLastSampled : drafted_token(depth - 1);
      context.position += depth + 1;
      output.insert(output.end(), drafts.begin(), drafts.begin() + depth);
    } else if (draw.guess == Guess::kDrafted) {
      const int index = sequence.num_drafts - rows_to_end;
      token = drafted_token(index);
      output = contexts.back().history.output;
      output.push_back(drafts[index]);
    } else if (draw.guess != Guess::kNone) {
      const Draw& before = draws[i - 1];
      const auto& [history, position] = contexts.back();
      token = allowed_draws(before.logits, before.sampling, before.biases, before.mask, history, position)[0];
      if (draw.guess == Guess::kWrong) token = runner_up(before.logits, token);
      output = history.output;
      output.push_back(token);
    }
    contexts.push_back(std::move(context));
  }
  return contexts;
}

void Sampler::reset_history(int slot, StepPlan& plan) const {
  const auto& [prompt, output] = histories_[slot];
  std::vector<TokenId>& tokens = plan.history_tokens;
  plan.history_resets.push_back({slot, static_cast<int32_t>(tokens.size()),
                                 static_cast<int32_t>(prompt.size()), static_cast<int32_t>(output.size())});
  tokens.insert(tokens.end(), prompt.begin(), prompt.end());
  tokens.insert(tokens.end(), output.begin(), output.end());
}

void check_sampling(const std::string& name, int vocab_size, int num_slots,
                    const std::function<void(Sampler&, Verdict&)>& run, int max_draws) {
  ModelConfig config = with_attention({2, 1, 64, 64});
  config.hidden_size = 64;
  config.vocab_size = vocab_size;
  const int max_logit_rows = num_slots * max_draws + 12;
  on_each_backend(
      fmt::format("{} of {}", name, vocab_size), config,
      {max_logit_rows + num_slots, max_logit_rows, num_slots, kMaxLength, KvFormat::kBf16, max_draws > 1},
      [&](Rig& rig, Verdict& verdict) {
        Sampler sampler(rig, verdict, num_slots);
        run(sampler, verdict);
      });
}

}  // namespace qwick::checks
