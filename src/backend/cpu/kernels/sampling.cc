// Every array of logits here is padded to whole vectors with kNever, which no search finds and no sum counts.

#include "backend/cpu/kernels/sampling.h"

#include <algorithm>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();
// Above -log(-log(u)) for the largest u that sampling_noise gives.
constexpr float kLargestNoise = 16.7F;

using Logits = std::span<const float>;

// `values` has room for the padding.
Logits pad(float* values, size_t size) {
  const size_t padded_size = round_up<size_t>(size, kLanes);
  std::fill(values + size, values + padded_size, kNever);
  return {values, padded_size};
}

// Several chains, since one would wait for each result.
template <typename Combine>
HWY_INLINE Floats fold(Logits logits, Floats start, const Combine& combine) {
  constexpr size_t kChains = 4;
  Floats chains[kChains] = {start, start, start, start};
  size_t i = 0;
  for (; i + kChains * kLanes <= logits.size(); i += kChains * kLanes) {
    HWY_UNROLL(4)
    for (size_t chain = 0; chain < kChains; ++chain)
      chains[chain] = combine(chains[chain], load(&logits[i + chain * kLanes]));
  }
  Floats result = combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]));
  for (; i < logits.size(); i += kLanes)
    result = combine(result, hn::LoadNOr(start, kFloats, &logits[i], logits.size() - i));
  return result;
}

bool are_finite(Logits unpadded) {
  // Zero times an infinity or a NaN is a NaN.
  const auto add = [](Floats zeros, Floats values) HWY_ATTR { return hn::MulAdd(values, splat(0), zeros); };
  return sum_of(fold(unpadded, splat(0), add)) == 0;
}

float largest_of(Logits logits) {
  const auto larger = [](Floats left, Floats right) HWY_ATTR { return hn::Max(left, right); };
  return hn::ReduceMax(kFloats, fold(logits, splat(kNever), larger));
}

// The first token from `first` on whose logit reaches `floor`, or -1.
TokenId find_at_least(Logits logits, float floor, TokenId first = 0) {
  for (size_t i = first - first % kLanes; i < logits.size(); i += kLanes) {
    if (hn::AllFalse(kFloats, hn::Ge(load(&logits[i]), splat(floor)))) continue;
    for (size_t token = std::max<size_t>(i, first); token < i + kLanes; ++token) {
      if (logits[token] >= floor) return static_cast<TokenId>(token);
    }
  }
  return -1;
}

// Two measures of a set of tokens: how many they are, and their probability up to a common factor.
struct Count {
  HWY_INLINE Floats operator()(Floats /*logits*/) const { return splat(1); }
};
struct Mass {
  float largest = 0;
  float temperature = 1;
  HWY_INLINE Floats operator()(Floats logits) const {
    return exp_of_negative(hn::Mul(hn::Sub(logits, splat(largest)), splat(1 / temperature)));
  }
};

template <typename Measure>
double measure_from(Logits logits, float floor, const Measure& measure) {
  // FP32 sums of a whole vocabulary would lose the small terms.
  constexpr size_t kRunValues = 256 * kLanes;
  double total = 0;
  for (size_t run = 0; run < logits.size(); run += kRunValues) {
    Floats sums = splat(0);
    for (size_t i = run; i < std::min(run + kRunValues, logits.size()); i += kLanes) {
      const Floats values = load(&logits[i]);
      sums = hn::Add(sums, hn::IfThenElseZero(hn::Ge(values, splat(floor)), measure(values)));
    }
    total += sum_of(sums);
  }
  return total;
}

// Some tokens' logits, with their extremes.
struct Candidates {
  Logits logits;
  float smallest = 0;
  float largest = 0;
};

// Those in [low, high]. `out` may be where `logits` lie.
Candidates keep_between(Logits logits, float low, float high, float* out) {
  Floats smallest = splat(high);
  Floats largest = splat(low);
  size_t count = 0;
  for (size_t i = 0; i < logits.size(); i += kLanes) {
    const Floats values = load(&logits[i]);
    const auto is_kept = hn::And(hn::Ge(values, splat(low)), hn::Le(values, splat(high)));
    smallest = hn::IfThenElse(is_kept, hn::Min(smallest, values), smallest);
    largest = hn::IfThenElse(is_kept, hn::Max(largest, values), largest);
    count += hn::CompressStore(values, is_kept, kFloats, out + count);
  }
  return {pad(out, count), hn::ReduceMin(kFloats, smallest), hn::ReduceMax(kFloats, largest)};
}

// The logit of the token with which the likeliest ones reach a measure of `goal`; the smallest if they never
// do. Each round halves the range of the candidates, and drops those on the wrong side.
template <typename Measure>
float find_cutoff(Candidates candidates, double goal, const Measure& measure, float* scratch) {
  while (candidates.smallest < candidates.largest) {
    const auto [logits, smallest, largest] = candidates;
    const float middle = std::clamp(smallest / 2 + largest / 2, std::nextafter(smallest, largest), largest);
    const double above = measure_from(logits, middle, measure);
    if (above >= goal) {
      candidates = keep_between(logits, middle, largest, scratch);
    } else {
      goal -= above;
      candidates = keep_between(logits, smallest, std::nextafter(middle, smallest), scratch);
    }
  }
  return candidates.smallest;
}

// The smallest logit that min-p, top-k and top-p let through.
float find_floor(Logits logits, float largest, const Sampling& sampling, float* scratch) {
  float floor = sampling.min_p > 0
                    ? std::min(largest + sampling.temperature * std::log(sampling.min_p), largest)
                    : kLowest;
  if (sampling.top_k > 0) {
    floor = find_cutoff(keep_between(logits, floor, largest, scratch), sampling.top_k, Count{}, scratch);
  }
  if (sampling.top_p < 1) {
    const Candidates candidates = keep_between(logits, floor, largest, scratch);
    const Mass mass{largest, sampling.temperature};
    floor =
        find_cutoff(candidates, sampling.top_p * measure_from(candidates.logits, floor, mass), mass, scratch);
  }
  return floor;
}

TokenId draw(Logits logits, const Sampling& sampling, int position, float* scratch) {
  const float largest = largest_of(logits);
  TokenId best = find_at_least(logits, largest);
  if (sampling.temperature == 0) return best;

  const float floor = find_floor(logits, largest, sampling, scratch);
  const auto score_of = [&](TokenId token, float noise) {
    return (logits[token] - largest) / sampling.temperature - std::log(-std::log(noise));
  };
  float best_score = score_of(best, sampling_noise(sampling.seed, position, best));
  const Mass mass{largest, sampling.temperature};
  for (size_t first = 0; first < logits.size(); first += kLanes) {
    const float reach = std::max(floor, largest + (best_score - kLargestNoise) * sampling.temperature);
    const Floats values = load(&logits[first]);
    if (hn::AllFalse(kFloats, hn::Ge(values, splat(reach)))) continue;
    // As -log(u) >= 1 - u, a token wins only if 1 - u is below this. The factor covers rounding.
    HWY_ALIGN float limits[kLanes];
    store(hn::Mul(mass(values), splat(1.01F * std::exp(-best_score))), limits);
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto token = static_cast<TokenId>(first + lane);
      if (logits[token] < reach) continue;
      const float noise = sampling_noise(sampling.seed, position, token);
      if (1 - noise > limits[lane]) continue;
      if (const float score = score_of(token, noise); score > best_score) {
        best_score = score;
        best = token;
      }
    }
  }
  return best;
}

float keep_finite(float logit) { return std::clamp(logit, kLowest, -kLowest); }

void apply_penalties(std::span<float> logits, const LogitRow& row, const StepState& step) {
  const TokenCount* counts = step.counts(step.slot(row.row));
  // The counts do not hold the drafts yet.
  const std::span drafts = step.drafts_through(row.row);
  float drafts_logits[kMaxDrafts];
  for (size_t i = 0; i < drafts.size(); ++i) {
    const TokenCount count = counts[drafts[i]] + std::ranges::count(drafts, drafts[i]);
    drafts_logits[i] = keep_finite(penalise(logits[drafts[i]], count, row.sampling));
  }
  for (size_t first = 0; first < logits.size(); first += kLanes) {
    const size_t end = std::min(first + kLanes, logits.size());
    if (hn::AllTrue(kWords, hn::Eq(hn::LoadN(kWords, counts + first, end - first), hn::Zero(kWords))))
      continue;
    for (size_t token = first; token < end; ++token) {
      logits[token] = keep_finite(penalise(logits[token], counts[token], row.sampling));
    }
  }
  for (size_t i = 0; i < drafts.size(); ++i) logits[drafts[i]] = drafts_logits[i];
}

void apply_mask(std::span<float> padded, const uint32_t* mask) {
  constexpr int kWordTokens = 32;
  const auto lane_bits = hn::Shl(hn::Set(kWords, 1), hn::Iota(kWords, 0));
  for (size_t first = 0; first < padded.size(); first += kLanes) {
    const auto bits = hn::Set(kWords, mask[first / kWordTokens] >> first % kWordTokens);
    const auto is_allowed = hn::RebindMask(kFloats, hn::TestBit(bits, lane_bits));
    store(hn::IfThenElse(is_allowed, load(&padded[first]), splat(kNever)), &padded[first]);
  }
}

// A copy with bias, penalties and mask applied, if there are any. Allowed tokens stay finite.
Logits adjust(Logits logits, size_t vocab_size, const LogitRow& row, const uint32_t* mask,
              const StepState& step, float* out) {
  if (row.num_biases == 0 && !row.sampling.has_penalties() && mask == nullptr) return logits;
  std::ranges::copy(logits, out);
  for (const auto [token, bias] : step.biases(row)) out[token] = keep_finite(out[token] + bias);
  if (row.sampling.has_penalties()) apply_penalties({out, vocab_size}, row, step);
  if (mask != nullptr) apply_mask({out, logits.size()}, mask);
  return {out, logits.size()};
}

void write_logprobs(Logits logits, int num_top, TokenResult& result) {
  const float largest = largest_of(logits);
  const auto log_total = static_cast<float>(std::log(measure_from(logits, kLowest, Mass{largest})));
  result.logprob = logits[result.token] - largest - log_total;

  int count = 0;
  float floor = kLowest;
  for (TokenId token = -1; num_top > 0 && (token = find_at_least(logits, floor, token + 1)) >= 0;) {
    count = std::min(count + 1, num_top);
    int place = count - 1;
    for (; place > 0 && logits[token] > logits[result.top_tokens[place - 1]]; --place) {
      result.top_tokens[place] = result.top_tokens[place - 1];
    }
    result.top_tokens[place] = token;
    if (count == num_top) floor = std::nextafter(logits[result.top_tokens[count - 1]], -kNever);
  }
  for (int i = 0; i < count; ++i) result.top_logprobs[i] = logits[result.top_tokens[i]] - largest - log_total;
}

}  // namespace

size_t sampling_scratch_size(int vocab_size) { return 2 * round_up<size_t>(vocab_size, kLanes); }

TokenResult sample(const LogitRow& row, std::span<float> logits, const uint32_t* mask, const StepState& step,
                   float* scratch) {
  TokenResult result{.token = std::max(row.target, 0), .is_finite = are_finite(logits)};
  if (result.is_finite == 0) return result;
  const Logits padded = pad(logits.data(), logits.size());
  if (row.target == kSample) {
    const Logits adjusted = adjust(padded, logits.size(), row, mask, step, scratch + padded.size());
    result.token = draw(adjusted, row.sampling, step.position(row.row), scratch);
  }
  if (row.num_top_logprobs >= 0) write_logprobs(padded, row.num_top_logprobs, result);
  return result;
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
