// A page holds, for each key head, its keys and then its values, both as panels of weights: the keys'
// outputs are tokens, and the values' columns are. So scores and weighted sums are ordinary tile products.

#include "backend/cpu/kernels/attention.h"

#include <algorithm>
#include <limits>

#include "backend/cpu/kernels/tile.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr int kMaxHeadSize = 256;
// Queries that use each page while it is in the cache.
constexpr int kTaskQueries = 96;
// A task that is more than this share of a thread's work is split. That gives fewer than twice as many
// pieces.
constexpr int kTasksAThread = 4;
constexpr int kMinPagesAPiece = 2;

int num_softmaxes(int num_threads) { return (1 + 2 * kTasksAThread) * num_threads; }

// The operands are laid out alike for either cache.
static_assert(Fp8Format::kDepth == Bf16Format::kDepth);

template <typename Format>
HWY_INLINE typename Format::Value encode(float value, float scale) {
  if constexpr (Format::kHasScales) {
    return float_to_fp8(value / scale);
  } else {
    return float_to_bf16(value);
  }
}

// Products run past a sequence's last token with weights of zero, which would not cancel a stale NaN or
// infinity. This zeroes those in one panel of values, from the step that holds token `end`.
template <typename Format>
HWY_INLINE void clear_stale_values(typename Format::Value* panel, int end) {
  const hn::CappedTag<typename Format::Value, kPanelWidth> tag;
  const auto not_finite = hn::Set(tag, Format::kHasScales ? 0x7f : 0x7f80);
  for (int i = (end - end % Format::kDepth) * kPanelWidth; i < round_up(end, kPanelWidth) * kPanelWidth;
       i += hn::MaxLanes(tag)) {
    const auto values = hn::LoadU(tag, panel + i);
    const auto is_stale = hn::Eq(hn::And(values, not_finite), not_finite);
    if (!hn::AllFalse(tag, is_stale)) hn::StoreU(hn::IfThenZeroElse(is_stale, values), tag, panel + i);
  }
}

}  // namespace

struct Attention::Layer {
  const FloatRows& projected;
  const AttentionWeights& weights;
  const LazyCache<KvCache>& cache;
};

// For each query of a task, over the tokens so far: with w = exp(score - largest), the sums of w and of w *
// value.
struct Attention::Softmax {
  float sums[kTaskQueries][kMaxHeadSize];
  float totals[kTaskQueries][kLanes];
  float largest[kTaskQueries];

  void clear(int query, int head_size) {
    std::fill_n(sums[query], head_size, 0);
    store(splat(0), totals[query]);
    largest[query] = std::numeric_limits<float>::lowest();
  }

  // Turns one page's scores into weights. Only those in [first, end) count, which may reach beyond the page.
  HWY_INLINE void weigh(int query, float* scores, int first, int end, int head_size) {
    constexpr float kHidden = -std::numeric_limits<float>::infinity();
    if (first > 0) std::fill_n(scores, std::min(first, kPageTokens), kHidden);
    if (end < kPageTokens) std::fill(scores + std::max(end, 0), scores + kPageTokens, kHidden);
    Floats peak = load(scores);
    for (int i = kLanes; i < kPageTokens; i += kLanes) peak = hn::Max(peak, load(scores + i));
    Floats total = load(totals[query]);
    if (!hn::AllFalse(kFloats, hn::Gt(peak, splat(largest[query])))) {
      const float new_largest = hn::ReduceMax(kFloats, peak);
      const Floats fade = exp_of_negative(splat(largest[query] - new_largest));
      scale(sums[query], hn::GetLane(fade), nullptr, head_size, sums[query]);
      total = hn::Mul(total, fade);
      largest[query] = new_largest;
    }
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weights = exp_of_negative(hn::Sub(load(scores + i), splat(largest[query])));
      total = hn::Add(total, weights);
      store(weights, scores + i);
    }
    store(total, totals[query]);
  }
};

int64_t Attention::Task::cost() const {
  return static_cast<int64_t>(end_page - first_page) * ceil_div(num_queries, kTileRows);
}

Attention::Attention(const ModelConfig& config, const StepLimits& limits, const StepState& step,
                     ThreadPool& pool)
    : shape_(config.attention),
      epsilon_(config.norm_epsilon),
      format_(limits.kv_format == KvFormat::kFp8 ? WeightFormat::kFp8Block : WeightFormat::kBf16),
      step_(step),
      pool_(pool),
      softmaxes_(num_softmaxes(pool.num_threads()), Paging::kSmall) {
  writes_.reserve(limits.max_rows);
  tasks_.reserve(limits.max_rows * shape_.num_kv_heads + num_softmaxes(pool.num_threads()));
  merges_.reserve(num_softmaxes(pool.num_threads()));
}

size_t Attention::scratch_bytes(int num_threads) { return num_softmaxes(num_threads) * sizeof(Softmax); }

void Attention::plan() {
  writes_.clear();
  tasks_.clear();
  for (const ResolvedSequence& sequence : step_.sequences()) {
    for (int done = 0; done < sequence.num_rows; done += writes_.back().num_rows) {
      const int room = kPageTokens - (sequence.position + done) % kPageTokens;
      writes_.push_back({sequence.first_row + done, std::min(sequence.num_rows - done, room)});
    }
    const int num_queries = sequence.num_rows * (shape_.num_kv_heads > 0 ? group_size() : 0);
    for (int first = 0; first < num_queries; first += kTaskQueries) {
      Task task{&sequence, 0, first, std::min(num_queries - first, kTaskQueries)};
      task.end_page = step_.position(row_of(task, task.num_queries - 1)) / kPageTokens + 1;
      for (; task.kv_head < shape_.num_kv_heads; ++task.kv_head) tasks_.push_back(task);
    }
  }
  split_long_tasks();
  std::ranges::sort(tasks_, std::greater(), &Task::cost);
}

void Attention::split_long_tasks() {
  int64_t total_cost = 0;
  for (const Task& task : tasks_) total_cost += task.cost();
  const int64_t fair_cost = ceil_div<int64_t>(total_cost, kTasksAThread * pool_.num_threads());

  merges_.clear();
  int partial = pool_.num_threads();
  for (size_t index = 0, num_whole = tasks_.size(); index < num_whole; ++index) {
    Task piece = tasks_[index];
    const int num_pages = piece.end_page;
    const int num_pieces = std::min<int>(ceil_div(piece.cost(), fair_cost), num_pages / kMinPagesAPiece);
    if (num_pieces < 2) continue;
    piece.partial = partial;
    merges_.push_back({piece, num_pieces});
    for (int i = 0; i < num_pieces; ++i) {
      piece.first_page = num_pages * i / num_pieces;
      piece.end_page = num_pages * (i + 1) / num_pieces;
      piece.partial = partial++;
      (i == 0 ? tasks_[index] : tasks_.emplace_back()) = piece;
    }
  }
}

void Attention::cache_keys(const FloatRows& projected, const AttentionWeights& weights,
                           const LazyCache<KvCache>& cache) {
  const auto write = format_ == WeightFormat::kBf16 ? &Attention::write_cache<Bf16Format>
                                                    : &Attention::write_cache<Fp8Format>;
  pool_.for_each(static_cast<int>(writes_.size()) * shape_.num_kv_heads, [&](int index, int) {
    (this->*write)({projected, weights, cache}, writes_[index / shape_.num_kv_heads],
                   index % shape_.num_kv_heads);
  });
}

void Attention::run(const FloatRows& projected, const AttentionWeights& weights,
                    const LazyCache<KvCache>& cache, const FloatRows& out) {
  cache_keys(projected, weights, cache);
  const Layer layer{projected, weights, cache};
  pool_.for_each(static_cast<int>(tasks_.size()), [&](int index, int thread) {
    const Task& task = tasks_[index];
    Softmax& softmax = softmaxes_.data()[task.partial >= 0 ? task.partial : thread];
    attend(layer, task, softmax);
    if (task.partial < 0) write_output(layer, task, {&softmax, 1}, out);
  });
  pool_.for_each(static_cast<int>(merges_.size()), [&](int index, int) {
    const auto& [task, num_partials] = merges_[index];
    write_output(layer, task, softmaxes_.span().subspan(task.partial, num_partials), out);
  });
}

std::byte* Attention::keys_of(const Layer& layer, int slot, int page_index, int kv_head) const {
  return layer.cache.entry(step_.page(slot, page_index)) +
         value_bytes(format_) * kv_head * 2 * kPageTokens * shape_.head_size;
}

void Attention::norm_and_rotate(const float* head, const float* gains, float factor, int row,
                                float* out) const {
  if (gains != nullptr) factor *= inverse_rms(head, shape_.head_size, epsilon_);
  scale(head, factor, gains, shape_.head_size, out);
  const int num_pairs = shape_.rotary_size / 2;
  const float* rotation = step_.rotation(row);
  for (int i = 0; i < num_pairs; i += kLanes) {
    const Floats cosine = load(rotation + i);
    const Floats sine = load(rotation + num_pairs + i);
    const Floats first = load(out + i);
    const Floats second = load(out + num_pairs + i);
    store(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), out + i);
    store(hn::MulAdd(first, sine, hn::Mul(second, cosine)), out + num_pairs + i);
  }
}

template <typename Format>
void Attention::write_cache(const Layer& layer, const Write& write, int kv_head) const {
  using Value = typename Format::Value;
  const AttentionWeights& weights = layer.weights;
  const int head_size = shape_.head_size;
  const int position = step_.position(write.first_row);
  auto* keys =
      reinterpret_cast<Value*>(keys_of(layer, step_.slot(write.first_row), position / kPageTokens, kv_head));
  Value* values = keys + kPageTokens * head_size;
  for (int output = 0; output < head_size; output += kPanelWidth) {
    clear_stale_values<Format>(values + output * kPageTokens, position % kPageTokens + write.num_rows);
  }

  for (int i = 0; i < write.num_rows; ++i) {
    const int token = position % kPageTokens + i;
    const float* heads = layer.projected.row(write.first_row + i) + kv_head * head_size;
    HWY_ALIGN float key[kMaxHeadSize];
    norm_and_rotate(heads + shape_.key_offset(), floats_of(weights.key_norm.get()), 1, write.first_row + i,
                    key);
    static constexpr float kUnseen[kMaxHeadSize] = {};
    const float* value = position + i >= weights.first_key ? heads + shape_.value_offset() : kUnseen;
    Value* key_panel = keys + (token - token % kPanelWidth) * head_size;
    for (int j = 0; j < head_size; ++j) {
      key_panel[panel_index<Format>(token % kPanelWidth, j)] = encode<Format>(key[j], weights.key_scale);
      Value* value_panel = values + (j - j % kPanelWidth) * kPageTokens;
      value_panel[panel_index<Format>(j % kPanelWidth, token)] =
          encode<Format>(value[j], weights.value_scale);
    }
  }
}

void Attention::attend(const Layer& layer, const Task& task, Softmax& softmax) const {
  const int head_size = shape_.head_size;
  const int slot = task.sequence->slot;
  HWY_ALIGN uint32_t query_words[kTaskQueries * kMaxHeadSize / Bf16Format::kDepth];
  const Operand queries = Operand::for_bf16(query_words, task.num_queries, head_size);
  int positions[kTaskQueries];
  for (int query = 0; query < task.num_queries; ++query) {
    const int row = row_of(task, query);
    HWY_ALIGN float head[kMaxHeadSize];
    norm_and_rotate(layer.projected.row(row) + head_of(task, query) * shape_.query_stride(),
                    floats_of(layer.weights.query_norm.get()), 1 / std::sqrt(static_cast<float>(head_size)),
                    row, head);
    queries.put(query, 0, head, head_size);
    positions[query] = step_.position(row);
    softmax.clear(query, head_size);
  }

  const size_t bytes = value_bytes(format_);
  static_assert(kMaxHeadSize == 2 * kFp8Block);
  const float key_scales[] = {layer.weights.key_scale, layer.weights.key_scale};
  for (int page = task.first_page; page < task.end_page; ++page) {
    const int page_start = page * kPageTokens;
    const std::byte* keys = keys_of(layer, slot, page, task.kv_head);
    const std::byte* next_keys = keys_of(layer, slot, std::min(page + 1, task.end_page - 1), task.kv_head);
    for (int first = 0; first < task.num_queries; first += kTileRows) {
      const int num_queries = queries.tile_rows(first);
      const int num_tokens = std::min(positions[first + num_queries - 1] + 1 - page_start, kPageTokens);
      if (num_tokens <= 0) continue;
      // Each panel fetches its counterpart in the next page.
      const auto lookahead = [&](size_t offset, int num_columns) {
        return Lookahead::shared(next_keys + offset, bytes * kPanelWidth * num_columns, first,
                                 task.num_queries);
      };

      HWY_ALIGN float scores[kTileRows][kPageTokens];
      for (int token = 0; token < num_tokens; token += kPanelWidth) {
        const size_t offset = bytes * token * head_size;
        multiply_tile(
            queries, {format_, keys + offset, key_scales},
            {first, 0, head_size, &scores[0][token], kPageTokens, false, lookahead(offset, head_size)});
      }
      HWY_ALIGN uint32_t weight_words[kTileRows * kPageTokens / Bf16Format::kDepth];
      const Operand weights = Operand::for_bf16(weight_words, num_queries, kPageTokens);
      for (int i = 0; i < num_queries; ++i) {
        softmax.weigh(first + i, scores[i], layer.weights.first_key - page_start,
                      positions[first + i] + 1 - page_start, head_size);
        weights.put(i, 0, scores[i], kPageTokens);
      }
      for (int output = 0; output < head_size; output += kPanelWidth) {
        const size_t offset = bytes * (head_size + output) * kPageTokens;
        multiply_tile(weights, {format_, keys + offset, &layer.weights.value_scale},
                      {0, 0, round_up(num_tokens, kPanelWidth), &softmax.sums[first][output], kMaxHeadSize,
                       true, lookahead(offset, kPageTokens)});
      }
    }
  }
}

void Attention::write_output(const Layer& layer, const Task& task, std::span<const Softmax> partials,
                             const FloatRows& rows) const {
  const int head_size = shape_.head_size;
  for (int query = 0; query < task.num_queries; ++query) {
    float largest = std::numeric_limits<float>::lowest();
    for (const Softmax& partial : partials) largest = std::max(largest, partial.largest[query]);

    const int row = row_of(task, query);
    float* out = rows.row(row) + head_of(task, query) * head_size;
    std::fill_n(out, head_size, 0);
    Floats total = splat(0);
    for (const Softmax& partial : partials) {
      const Floats fade = exp_of_negative(splat(partial.largest[query] - largest));
      total = hn::MulAdd(load(partial.totals[query]), fade, total);
      for (int i = 0; i < head_size; i += kLanes)
        store(hn::MulAdd(load(partial.sums[query] + i), fade, load(out + i)), out + i);
    }
    // A query before the first key sees nothing, and gives zeros.
    if (const float sum = sum_of(total); sum != 0) scale(out, 1 / sum, nullptr, head_size, out);
    if (!shape_.has_gate) continue;
    const float* gate = layer.projected.row(row) + head_of(task, query) * shape_.query_stride() + head_size;
    for (int i = 0; i < head_size; i += kLanes)
      store(hn::Mul(load(out + i), sigmoid(load(gate + i))), out + i);
  }
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
