#include "backend/cuda/sampler_block.cuh"

namespace qwick::cuda {
namespace {

// Finds a row's log-sum, then its likeliest tokens one at a time; each costs a new look at only its own
// group.
__global__ void __launch_bounds__(kRowThreads) logprobs_kernel(const __grid_constant__ Sampler sampler) {
  __shared__ Ranked group_best[kMostTokenGroups];
  const int num_wanted = sampler.step.logit_rows[blockIdx.x].num_top_logprobs;
  if (num_wanted < 0) return;
  const float* logits = sampler.logits[blockIdx.x];
  const int warp = warp_index();
  const auto find_best_below = [&](int group, Ranked bound, auto visit) {
    float values[kLaneTokens];
    load_lane_tokens(logits, group, sampler.vocab_size, values);
    Ranked best = 0;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (first_token(group) + i >= sampler.vocab_size) continue;
      const Ranked ranked = rank(values[i], first_token(group) + i);
      if (ranked < bound) best = max(best, ranked);
      visit(values[i]);
    }
    best = warp_best(best);
    if (lane_index() == 0) group_best[group] = best;
  };
  const auto find_best = [&] {
    __syncthreads();
    Ranked best = 0;
    for (int group = threadIdx.x; group < sampler.num_groups(); group += kRowThreads) {
      best = max(best, group_best[group]);
    }
    return block_best(best);
  };

  float own_largest = -3e38F;
  float own_sum = 0;
  for (int group = warp; group < sampler.num_groups(); group += kRowWarps) {
    find_best_below(group, ~Ranked{0}, [&](float logit) {
      if (logit > own_largest) {
        own_sum *= __expf(own_largest - logit);
        own_largest = logit;
      }
      own_sum += __expf(logit - own_largest);
    });
  }
  Ranked best = find_best();
  const float log_sum = score_of(best) + logf(block_sum(own_sum * __expf(own_largest - score_of(best))));
  if (threadIdx.x == 0) sampler.log_sums[blockIdx.x] = log_sum;

  TokenResult& result = sampler.results[blockIdx.x];
  for (int i = 0; i < num_wanted && best != 0; ++i, best = find_best()) {
    if (threadIdx.x == 0) {
      result.top_tokens[i] = token_of(best);
      result.top_logprobs[i] = score_of(best) - log_sum;
    }
    if (warp == 0) find_best_below(token_of(best) / kTokenGroup, best, [](float) {});
  }
}

}  // namespace

void find_top_logprobs(const Gpu& gpu, const Sampler& sampler, int num_rows) {
  launch<logprobs_kernel>(gpu, {.grid = dim3(num_rows), .threads = kRowThreads, .overlaps = false}, sampler);
}

}  // namespace qwick::cuda
