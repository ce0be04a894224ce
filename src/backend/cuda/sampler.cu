#include "backend/cuda/sampler_block.cuh"

namespace qwick::cuda {
namespace {

__global__ void count_history_kernel(TokenCount* counts, HistoryReset reset, const TokenId* tokens) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= reset.num_prompt_tokens + reset.num_output_tokens) return;
  TokenCount* count = counts + tokens[reset.first_token + index];
  index < reset.num_prompt_tokens ? atomicOr(count, kInPrompt) : atomicAdd(count, 1);
}

__global__ void bias_kernel(const __grid_constant__ Sampler sampler) {
  const LogitRow& row = sampler.step.logit_rows[blockIdx.x];
  for (int i = threadIdx.x; i < row.num_biases; i += blockDim.x) {
    LogitBias& entry = sampler.biases[row.first_bias + i];
    const LogitBias wanted = entry;
    const float logit = sampler.logits[blockIdx.x][wanted.token];
    sampler.logits[blockIdx.x][wanted.token] = logit + wanted.bias;
    entry.bias = logit;
  }
}

// A logit that is not finite stays, to be reported. Infinity would be reported too, so the others get a value
// that no bias or penalty brings back.
__global__ void mask_kernel(const __grid_constant__ Sampler sampler, const int32_t* rows,
                            const uint32_t* words) {
  const int num_words = ceil_div(sampler.vocab_size, 32);
  const int own_word = blockIdx.x * blockDim.x + threadIdx.x;
  const uint32_t own = own_word < num_words ? words[blockIdx.y * num_words + own_word] : ~0U;
  float* logits = sampler.logits[rows[blockIdx.y]];
  const int first = (own_word - lane_index()) * 32 + lane_index();
  float values[kWarpSize];
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) values[i] = logits[min(first + 32 * i, sampler.vocab_size - 1)];
#pragma unroll
  for (int i = 0; i < kWarpSize; ++i) {
    const bool is_allowed = (__shfl_sync(kAllLanes, own, i) >> lane_index() & 1) != 0;
    if (!is_allowed && first + 32 * i < sampler.vocab_size && isfinite(values[i]))
      logits[first + 32 * i] = -1e25F;
  }
}

// A thread for each logit row; that of the row before a sequence's drafts does the work.
__global__ void accept_kernel(const __grid_constant__ Sampler sampler, int num_rows) {
  const int index = min(blockIdx.x * blockDim.x + threadIdx.x, num_rows - 1);
  const LogitRow& row = sampler.step.logit_rows[index];
  const ResolvedSequence sequence = sampler.step.sequences[sampler.step.rows[row.row].sequence];
  wait_for_predecessor();
  if (sequence.num_drafts == 0 || sequence.drafts_through(row.row) != 0) return;
  const int num_staying =
      accept_draws(sampler.drawn + index, sequence.num_drafts, sampler.step.cursors[sequence.slot]);
  for (int i = 0; i <= sequence.num_drafts; ++i) {
    sampler.results[index + i].stays = i < num_staying;
    if (i < num_staying && row.sampling.has_penalties())
      ++sampler.token_counts[sequence.slot][sampler.drawn[index + i]];
  }
}

// One row's logits, with penalties applied as they are read.
struct LogitReader {
  __device__ LogitReader(const Sampler& sampler, int index)
      : row(sampler.step.logit_rows[index]),
        place(sampler.step.rows[row.row]),
        slot(sampler.step.sequences[place.sequence].slot),
        num_drafts(sampler.step.sequences[place.sequence].drafts_through(row.row)),
        drafts(sampler.step.cursors[slot].drafts),
        vocab_size(sampler.vocab_size),
        logits(sampler.logits[index]),
        counts(row.target == kSample && row.sampling.has_penalties() ? sampler.token_counts[slot] : nullptr) {
  }

  __device__ float penalised(int token, float logit, TokenCount count) const {
    for (int i = 0; i < num_drafts; ++i) count += drafts[i] == token;
    return penalise(logit, count, row.sampling);
  }

  __device__ float at(int token) const {
    return counts != nullptr ? penalised(token, logits[token], counts[token]) : logits[token];
  }

  // Calls visit(token, logit) for this lane's share of a group.
  template <typename Visit>
  __device__ void read(int group, Visit visit) const {
    float values[kLaneTokens];
    TokenCount own_counts[kLaneTokens];
    load_lane_tokens(logits, group, vocab_size, values);
    if (counts != nullptr) load_lane_tokens<TokenCount>(counts, group, vocab_size, own_counts);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (first_token(group) + i >= vocab_size) continue;
      visit(first_token(group) + i,
            counts != nullptr ? penalised(first_token(group) + i, values[i], own_counts[i]) : values[i]);
    }
  }

  LogitRow row;
  ResolvedRow place;
  int slot;
  int num_drafts;  // before the token to be drawn
  const TokenId* drafts;
  int vocab_size;
  const float* logits;
  TokenCount* counts;
};

constexpr int kGroupWarps = 8;

__global__ void group_kernel(const __grid_constant__ Sampler sampler) {
  release_successor();
  const LogitReader reader(sampler, blockIdx.y);
  const int group = blockIdx.x * kGroupWarps + warp_index();
  wait_for_predecessor();
  if (group >= sampler.num_groups()) return;
  float largest = -INFINITY;
  bool is_finite = true;
  reader.read(group, [&](int, float logit) {
    largest = fmaxf(largest, logit);
    is_finite &= isfinite(logit);
  });
  largest = lane_max(largest);
  is_finite = __all_sync(kAllLanes, is_finite);
  if (lane_index() == 0) sampler.group_largest[blockIdx.y][group] = is_finite ? largest : NAN;
}

// The k-th largest of the values that for_each(visit) goes through, or -infinity if there are fewer: a radix
// search.
template <typename ForEach>
__device__ float kth_largest(int k, ForEach for_each) {
  __shared__ int histogram[256];
  __shared__ int2 found;  // the digit, and how many values lie in higher ones
  uint32_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x == 0) found.x = -1;
    for_each([&](float value) {
      const uint32_t digits = (sort_key(value) ^ prefix) >> shift;
      if (digits < 256) atomicAdd(histogram + digits, 1);
    });
    __syncthreads();
    if (threadIdx.x < kWarpSize) {
      const int top_digit = 255 - 8 * threadIdx.x;
      int own = 0;
      for (int i = 0; i < 8; ++i) own += histogram[top_digit - i];
      int through = own;
      for (int step = 1; step < kWarpSize; step *= 2) {
        const int higher = __shfl_up_sync(kAllLanes, through, step);
        if (threadIdx.x >= step) through += higher;
      }
      for (int i = 0, above = through - own; i < 8 && above < k; above += histogram[top_digit - i++]) {
        if (above + histogram[top_digit - i] >= k) found = {top_digit - i, above};
      }
    }
    __syncthreads();
    if (found.x < 0) return -INFINITY;
    prefix |= static_cast<uint32_t>(found.x) << shift;
    k -= found.y;
  }
  return from_sort_key(prefix);
}

// The tokens of one row whose logits reach a floor.
class Candidates {
 public:
  // The list of groups keeps their order, so that sums over it are the same from run to run.
  __device__ Candidates(const LogitReader& reader, const float* group_largest, int num_groups, float floor)
      : floor(floor), reader_(reader) {
    __shared__ uint16_t groups[kMostTokenGroups];
    __shared__ int warp_counts[kRowWarps];
    const int lane = lane_index();
    for (int first = 0; first < num_groups; first += kRowThreads) {
      const int group = first + threadIdx.x;
      const bool reaches = group < num_groups && group_largest[group] >= floor;
      const unsigned reaching = __ballot_sync(kAllLanes, reaches);
      if (lane == 0) warp_counts[threadIdx.x / kWarpSize] = __popc(reaching);
      __syncthreads();
      const int before = __reduce_add_sync(kAllLanes, lane < threadIdx.x / kWarpSize ? warp_counts[lane] : 0);
      if (reaches) groups[num_groups_ + before + __popc(reaching & ((1U << lane) - 1))] = group;
      num_groups_ += __reduce_add_sync(kAllLanes, warp_counts[lane]);
      __syncthreads();
    }
    groups_ = groups;
  }

  template <typename Visit>
  __device__ void for_each(Visit visit) const {
#pragma unroll 2
    for (int i = threadIdx.x / kWarpSize; i < num_groups_; i += kRowWarps) {
      reader_.read(groups_[i], [&](int token, float logit) {
        if (logit >= floor) visit(token, logit);
      });
    }
  }

  float floor;

 private:
  const LogitReader& reader_;
  const uint16_t* groups_;
  int num_groups_ = 0;
};

__device__ TokenId draw(const LogitReader& reader, const float* group_largest, int num_groups,
                        float largest) {
  // A million tokens this far down together weigh less than FP32 resolves, and noise lifts none by more
  // than 20.
  constexpr float kNegligible = -32;
  const Sampling& sampling = reader.row.sampling;
  const float coldness = 1 / sampling.temperature;
  float floor = largest + sampling.temperature * fmaxf(logf(sampling.min_p), kNegligible);
  if (sampling.top_k > 0 && sampling.top_k <= num_groups) {
    floor = fmaxf(floor, kth_largest(sampling.top_k, [&](auto visit) {
                    for (int group = threadIdx.x; group < num_groups; group += kRowThreads)
                      visit(group_largest[group]);
                  }));
  }
  Candidates candidates(reader, group_largest, num_groups, floor);
  if (sampling.top_k > 0) {
    candidates.floor = fmaxf(floor, kth_largest(sampling.top_k, [&](auto visit) {
                               candidates.for_each([&](int, float logit) { visit(logit); });
                             }));
  }
  const auto weight_of_candidates = [&] {
    float sum = 0;
    candidates.for_each([&](int, float logit) { sum += __expf((logit - largest) * coldness); });
    return block_sum(sum);
  };
  const float most_weight_above = sampling.top_p < 1 ? sampling.top_p * weight_of_candidates() : 0;

  // If the winner among all candidates is one that top-p keeps, it is also the winner among those. If not,
  // neither it nor any token below it is kept, and the draw is repeated without them.
  while (true) {
    Ranked best = 0;
    float best_score = -INFINITY;
    candidates.for_each([&](int token, float logit) {
      const float noise = sampling_noise(sampling.seed, reader.place.position, token);
      const float scaled = (logit - largest) * coldness;
      if (scaled - __logf(1 - noise) + 1e-3F < best_score) return;  // a cheap bound, as -log(u) >= 1 - u
      const float score = scaled - logf(-logf(noise));
      best = max(best, rank(score, token));
      best_score = fmaxf(best_score, score);
    });
    const TokenId token = token_of(block_best(best));
    if (sampling.top_p >= 1) return token;
    candidates.floor = nextafterf(reader.at(token), INFINITY);
    if (candidates.floor > largest || weight_of_candidates() < most_weight_above) return token;
  }
}

__global__ void __launch_bounds__(kRowThreads) draw_kernel(const __grid_constant__ Sampler sampler) {
  release_successor();
  const LogitReader reader(sampler, blockIdx.x);
  const LogitRow& row = reader.row;
  const float* group_largest = sampler.group_largest[blockIdx.x];
  wait_for_predecessor();
  Ranked best_group = 0;
  bool is_finite = true;
  for (int group = threadIdx.x; group < sampler.num_groups(); group += kRowThreads) {
    is_finite &= !isnan(group_largest[group]);
    best_group = max(best_group, rank(group_largest[group], group));
  }
  is_finite = __syncthreads_and(is_finite) != 0;
  best_group = block_best(best_group);

  TokenId token = row.target == kSample ? 0 : row.target;
  if (row.target == kSample && is_finite) {
    if (row.sampling.temperature > 0) {
      token = draw(reader, group_largest, sampler.num_groups(), score_of(best_group));
    } else {
      Ranked best = 0;
      reader.read(token_of(best_group), [&](int id, float logit) { best = max(best, rank(logit, id)); });
      token = token_of(warp_best(best));
    }
  }

  __shared__ float own_logit;  // before any bias
  if (row.num_top_logprobs >= 0) {
    if (threadIdx.x == 0) own_logit = reader.logits[token];
    __syncthreads();
    for (int i = threadIdx.x; i < row.num_biases; i += kRowThreads) {
      const LogitBias changed = sampler.biases[row.first_bias + i];
      if (changed.token == token) own_logit = changed.bias;
    }
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  TokenResult& result = sampler.results[blockIdx.x];
  result.token = token;
  result.is_finite = is_finite;
  if (row.num_top_logprobs >= 0) result.logprob = own_logit - sampler.log_sums[blockIdx.x];
  if (row.target != kSample) return;
  SlotCursor& cursor = sampler.step.cursors[reader.slot];
  if (sampler.draft_depth >= 0) {
    cursor.drafts[sampler.draft_depth] = token;
  } else if (sampler.step.sequences[reader.place.sequence].num_drafts > 0) {
    sampler.drawn[blockIdx.x] = token;
  } else {
    cursor.last_sampled = token;
    if (reader.counts != nullptr) ++reader.counts[token];
  }
}

}  // namespace

void reset_history(const Gpu& gpu, const Sampler& sampler, const HistoryReset& reset, const TokenId* tokens) {
  constexpr int kThreads = 256;
  TokenCount* counts = sampler.token_counts[reset.slot];
  check(cudaMemsetAsync(counts, 0, sampler.vocab_size * sizeof(TokenCount), gpu.stream),
        "clearing token counts");
  const dim3 grid((reset.num_prompt_tokens + reset.num_output_tokens) / kThreads + 1);
  launch<count_history_kernel>(gpu, {.grid = grid, .threads = kThreads, .overlaps = false}, counts, reset,
                               tokens);
}

void apply_biases(const Gpu& gpu, const Sampler& sampler, int num_rows) {
  launch<bias_kernel>(gpu, {.grid = dim3(num_rows), .threads = 256, .overlaps = false}, sampler);
}

void apply_masks(const Gpu& gpu, const Sampler& sampler, const int32_t* rows, const uint32_t* words,
                 int num_masks) {
  constexpr int kThreads = 128;
  const dim3 grid(ceil_div(sampler.vocab_size, 32 * kThreads), num_masks);
  launch<mask_kernel>(gpu, {.grid = grid, .threads = kThreads, .overlaps = false}, sampler, rows, words);
}

void accept_drafts(const Gpu& gpu, const Sampler& sampler, int num_rows) {
  launch<accept_kernel>(gpu, {dim3(ceil_div(num_rows, kWarpSize)), kWarpSize}, sampler, num_rows);
}

void draw_tokens(const Gpu& gpu, const Sampler& sampler, int num_rows) {
  launch<group_kernel>(
      gpu, {dim3(ceil_div(sampler.num_groups(), kGroupWarps), num_rows), kGroupWarps * kWarpSize}, sampler);
  launch<draw_kernel>(gpu, {dim3(num_rows), kRowThreads}, sampler);
}

}  // namespace qwick::cuda
