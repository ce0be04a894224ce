#include <algorithm>
#include <cmath>

#include "backend/step_rules.h"
#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

// What FP32 sums over a whole vocabulary and quick logarithms may be off by.
constexpr double kMassSlack = 1e-4;
constexpr double kScoreSlack = 1e-3;

struct Candidate {
  TokenId token;
  float logit;
};

std::vector<float> adjusted(std::span<const float> raw, const Sampling& sampling,
                            std::span<const LogitBias> biases, const History& history) {
  std::vector<float> logits(raw.begin(), raw.end());
  for (const LogitBias& bias : biases) logits[bias.token] += bias.bias;
  if (!sampling.has_penalties()) return logits;
  std::vector<int> counts(logits.size());
  std::vector<bool> is_seen(logits.size());
  for (const TokenId token : history.prompt) is_seen[token] = true;
  for (const TokenId token : history.output) ++counts[token];
  for (size_t token = 0; token < logits.size(); ++token) {
    float& logit = logits[token];
    if (is_seen[token] || counts[token] > 0) {
      logit = logit > 0 ? logit / sampling.repetition_penalty : logit * sampling.repetition_penalty;
    }
    if (counts[token] > 0) logit -= sampling.presence_penalty + sampling.frequency_penalty * counts[token];
  }
  return logits;
}

// How many of the candidates, likeliest first, pass the filters when their limits are eased by `slack`.
size_t count_kept(const std::vector<Candidate>& sorted, const Sampling& sampling, double slack) {
  const auto mass = [&](size_t i) {
    return std::exp((double{sorted[i].logit} - sorted[0].logit) / sampling.temperature);
  };
  const auto with_ties = [&](size_t count) {
    while (count < sorted.size() && sorted[count].logit == sorted[count - 1].logit) ++count;
    return count;
  };
  size_t count = sorted.size();
  while (count > 1 && mass(count - 1) < sampling.min_p * (1 - slack)) --count;
  if (sampling.top_k > 0) count = std::min<size_t>(count, sampling.top_k);
  count = with_ties(count);
  if (sampling.top_p >= 1) return count;

  double total = 0;
  for (size_t i = 0; i < count; ++i) total += mass(i);
  size_t kept = 1;
  for (double sum = mass(0); kept < count && sum < (sampling.top_p + slack) * total; ++kept)
    sum += mass(kept);
  return with_ties(kept);
}

}  // namespace

std::vector<TokenId> allowed_draws(std::span<const float> logits, const Sampling& sampling,
                                   std::span<const LogitBias> biases, const std::vector<bool>& mask,
                                   const History& history, int position) {
  std::vector<Candidate> sorted;
  const std::vector<float> scored = adjusted(logits, sampling, biases, history);
  for (TokenId token = 0; token < std::ssize(scored); ++token) {
    if (mask.empty() || mask[token]) sorted.push_back({token, scored[token]});
  }
  if (sampling.temperature == 0) return {std::ranges::max_element(sorted, {}, &Candidate::logit)->token};
  std::ranges::sort(sorted, std::greater{}, &Candidate::logit);

  const size_t surely_kept = count_kept(sorted, sampling, -kMassSlack);
  std::vector<double> scores(count_kept(sorted, sampling, kMassSlack));
  for (size_t i = 0; i < scores.size(); ++i) {
    const double noise = sampling_noise(sampling.seed, position, sorted[i].token);
    scores[i] = double{sorted[i].logit} / sampling.temperature - std::log(-std::log(noise));
  }
  const auto best = std::max_element(scores.begin(), scores.begin() + surely_kept);
  std::vector<TokenId> allowed{sorted[best - scores.begin()].token};
  for (size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] >= *best - kScoreSlack && sorted[i].token != allowed[0]) allowed.push_back(sorted[i].token);
  }
  return allowed;
}

std::vector<double> log_softmax(std::span<const float> logits) {
  const double largest = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - largest);
  std::vector<double> logprobs(logits.begin(), logits.end());
  const double log_total = largest + std::log(total);
  for (double& logprob : logprobs) logprob -= log_total;
  return logprobs;
}

}  // namespace qwick::checks
