// Each lane of a vector is one query, and keys and values are broadcast. So the softmax never crosses lanes,
// and heads of 72 need no padding.
//
// A word is what a lane multiplies at once: a pair of BF16 values where the CPU has such a product, and else
// one FP32 value. A head's queries and keys lie as [tile of kRows patches, word, patch], and its values as
// [word's patches, head_size].

#include "backend/cpu/kernels/vision_attention.h"

#include <algorithm>
#include <limits>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr int kDepth = Bf16Format::kDepth;
constexpr int kMaxHeadSize = 72;
// kRows by kVectors sums fill the registers. A row is a key, or one of a head's outputs.
constexpr int kRows = HWY_REGISTERS == 32 ? 8 : 4;
constexpr int kVectors = 3;
constexpr int kTaskQueries = kVectors * kLanes;
// The weights of this many keys stay in the first-level cache.
constexpr int kBlockKeys = 128;

// Weights are powers of two, of a score less an anchor. The anchor is some earlier score, not the largest, so
// it moves only when a block's weights come near to overflowing.
constexpr float kMaxExponent = 60;
constexpr float kMaxBlockTotal = 0x1p40F;

using QueryRow = float[kTaskQueries];

size_t part_words(const VisionShape& shape, int max_patches) {
  return round_up<size_t>(max_patches, kRows) * shape.head_size / kDepth;
}

// Where the first word of a patch's query or key lies.
size_t word_offset(int patch, int head_size) {
  return static_cast<size_t>(patch - patch % kRows) * (head_size / kDepth) + patch % kRows;
}

// The words that hold the vectors get(0) to get(kDepth - 1).
template <typename Get>
HWY_INLINE Floats to_words(const Get& get) {
  if constexpr (kDepth == 2) {
    const auto rounded = [&](int index) HWY_ATTR {
      return hn::Add(hn::BitCast(kWords, get(index)), hn::Set(kWords, 0x8000));
    };
    return hn::BitCast(kFloats,
                       hn::OrAnd(hn::ShiftRight<16>(rounded(0)), rounded(1), hn::Set(kWords, 0xffff0000)));
  } else {
    return get(0);
  }
}

// To 1 part in 13,000, which is well below the rounding of a weight to BF16.
HWY_INLINE Floats clamped_exp2(Floats x) {
  x = hn::Min(hn::Max(x, splat(-kMaxExponent)), splat(kMaxExponent));
  // Adding this constant rounds x, and leaves it in the lowest bits.
  const Floats rounder = splat(0x1.8p23F);
  const Floats whole = hn::Add(x, rounder);
  const Floats rest = hn::Sub(x, hn::Sub(whole, rounder));
  Floats series = hn::MulAdd(rest, splat(0.0551716691F), splat(0.242611122F));
  series = hn::MulAdd(series, rest, splat(0.693260985F));
  series = hn::MulAdd(series, rest, splat(0.999928074F));
  return hn::BitCast(kFloats,
                     hn::Add(hn::BitCast(kWords, series), hn::ShiftLeft<23>(hn::BitCast(kWords, whole))));
}

// out[row] = start[row * kStartStride] + the sum over steps of words[step * stride + row] * lanes[step].
template <int kStartStride>
HWY_NOINLINE void multiply(const float* words, int stride, const QueryRow* lanes, int num_steps,
                           const QueryRow* start, QueryRow* out) {
  Floats sums[kRows * kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i] = load(start[i / kVectors * kStartStride] + i % kVectors * kLanes);
  }
  const QueryRow* end = lanes + num_steps;
  do {
    const Floats vectors[kVectors] = {load(*lanes), load(*lanes + kLanes), load(*lanes + 2 * kLanes)};
    HWY_UNROLL(24)
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = multiply_add<kDepth>(vectors[i % kVectors], splat(words[i / kVectors]), sums[i]);
    }
    words += stride;
  } while (++lanes < end);
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) store(sums[i], out[i / kVectors] + i % kVectors * kLanes);
}

// Some queries of one head, against the keys so far.
class RunningSoftmax {
 public:
  RunningSoftmax(const float* queries, const float* keys, const float* values, int head_size,
                 PatchRange range)
      : keys_(keys), values_(values), head_size_(head_size) {
    for (int lane = 0; lane < kTaskQueries; ++lane) {
      const float* query = queries + word_offset(range.first + std::min(lane, range.count - 1), head_size);
      for (int word = 0; word < head_size / kDepth; ++word) queries_[word][lane] = query[word * kRows];
    }
    std::ranges::fill(anchors_, std::numeric_limits<float>::lowest());
  }

  void add_keys(int first, int end) {
    raise_anchors(first, first + kTokenPatches);
    for (int block_end = 0; first < end; first = block_end) {
      block_end = std::min(first - first % kRows + kBlockKeys, end);
      if (!weigh(first, block_end)) {
        raise_anchors(first, block_end);
        weigh(first, block_end);
      }
      for (int i = 0; i < kTaskQueries; i += kLanes) {
        store(hn::Add(load(totals_ + i), load(block_totals_ + i)), totals_ + i);
      }
      for (int output = 0; output < head_size_; output += kRows) {
        multiply<1>(values_of(first) + output, head_size_, weights_, (block_end - first) / kDepth,
                    &sums_[output], &sums_[output]);
      }
    }
  }

  void write(int lane, float* out) const {
    const float factor = 1 / totals_[lane];
    for (int output = 0; output < head_size_; ++output) out[output] = sums_[output][lane] * factor;
  }

 private:
  const float* values_of(int key) const { return values_ + static_cast<size_t>(key / kDepth) * head_size_; }

  // Calls take(key, scores) for each word's keys in [first, end), with a row of scores plus `start` for each.
  template <typename Take>
  HWY_INLINE void score(int first, int end, const QueryRow& start, const Take& take) const {
    HWY_ALIGN QueryRow scores[kRows];
    for (int tile = first - first % kRows; tile < end; tile += kRows) {
      multiply<0>(keys_ + word_offset(tile, head_size_), kRows, queries_, head_size_ / kDepth, &start,
                  scores);
      for (int key = std::max(tile, first); key < std::min(tile + kRows, end); key += kDepth) {
        take(key, &scores[key - tile]);
      }
    }
  }

  void raise_anchors(int first, int end) {
    HWY_ALIGN static constexpr QueryRow kZeros = {};
    HWY_ALIGN QueryRow earlier;
    std::ranges::copy(anchors_, earlier);
    score(first, end, kZeros, [&](int /*key*/, const QueryRow* scores) HWY_ATTR {
      for (int i = 0; i < kTaskQueries; i += kLanes) {
        store(hn::Max(load(anchors_ + i), hn::Max(load(scores[0] + i), load(scores[kDepth - 1] + i))),
              anchors_ + i);
      }
    });
    for (int i = 0; i < kTaskQueries; i += kLanes) {
      const Floats rise = hn::Sub(load(anchors_ + i), load(earlier + i));
      const Floats fade = exp_of_negative(hn::Mul(rise, splat(-std::numbers::ln2_v<float>)));
      store(hn::Mul(load(totals_ + i), fade), totals_ + i);
      for (QueryRow& row : sums_) store(hn::Mul(load(row + i), fade), row + i);
    }
  }

  // Returns false if the anchors are too low for these keys.
  bool weigh(int first, int end) {
    HWY_ALIGN QueryRow start;
    scale(anchors_, -1, nullptr, kTaskQueries, start);
    Floats totals[kVectors] = {splat(0), splat(0), splat(0)};
    score(first, end, start, [&](int key, const QueryRow* scores) HWY_ATTR {
      const float* values = values_of(key);
      for (int i = 0; i < kMaxHeadSize; i += kCacheLineBytes / sizeof(float)) prefetch(values + i);
      HWY_UNROLL(3)
      for (int i = 0; i < kVectors; ++i) {
        const Floats words = to_words([&](int index) HWY_ATTR {
          const Floats weights = clamped_exp2(load(scores[index] + i * kLanes));
          totals[i] = hn::Add(totals[i], weights);
          return weights;
        });
        store(words, weights_[(key - first) / kDepth] + i * kLanes);
      }
    });
    for (int i = 0; i < kVectors; ++i) store(totals[i], block_totals_ + i * kLanes);
    return hn::AllFalse(kFloats,
                        hn::Gt(hn::Max(totals[0], hn::Max(totals[1], totals[2])), splat(kMaxBlockTotal)));
  }

  HWY_ALIGN QueryRow queries_[kMaxHeadSize / kDepth];
  HWY_ALIGN QueryRow weights_[kBlockKeys / kDepth];
  HWY_ALIGN QueryRow sums_[kMaxHeadSize] = {};
  HWY_ALIGN QueryRow totals_ = {};
  HWY_ALIGN QueryRow block_totals_;
  HWY_ALIGN QueryRow anchors_;
  const float* keys_;
  const float* values_;
  int head_size_;
};

}  // namespace

VisionAttention::VisionAttention(const VisionShape& shape, int max_patches, ThreadPool& pool)
    : shape_(shape),
      pool_(pool),
      part_words_(part_words(shape, max_patches)),
      words_(bytes(shape, max_patches) / sizeof(float)) {}

size_t VisionAttention::bytes(const VisionShape& shape, int max_patches) {
  return 3 * sizeof(float) * shape.num_heads * part_words(shape, max_patches);
}

void VisionAttention::begin(const PatchGrid& grid) {
  grid_ = grid;
  const int count = shape_.head_size / 4;
  const int num_positions = std::max(grid.rows, grid.columns);
  rotations_.resize(size_t{2} * num_positions * count);
  for (int i = 0; i < count; ++i) {
    const float frequency = std::pow(kVisionRopeBase, -static_cast<float>(i) / static_cast<float>(count));
    for (int position = 0; position < num_positions; ++position) {
      rotations_[2 * position * count + i] = std::cos(static_cast<float>(position) * frequency);
      rotations_[(2 * position + 1) * count + i] = std::sin(static_cast<float>(position) * frequency);
    }
  }
}

// The two values that turn together share a word, or lie half a head apart.
void VisionAttention::keep_rotated(int patch, const float* projected) const {
  constexpr int kMaxPairs = round_up(kMaxHeadSize / 2, kLanes);
  const int num_pairs = shape_.head_size / 2;
  const int count = num_pairs / 2;
  const PatchPlace place = grid_.place(patch);
  HWY_ALIGN float cosines[kMaxPairs] = {};
  HWY_ALIGN float sines[kMaxPairs] = {};
  for (const auto& [position, first] : {std::pair{place.row, 0}, {place.column, count}}) {
    std::copy_n(&rotations_[2 * position * count], count, cosines + first);
    std::copy_n(&rotations_[(2 * position + 1) * count], count, sines + first);
  }

  const float query_factor = std::numbers::log2e_v<float> / std::sqrt(static_cast<float>(shape_.head_size));
  for (const Part part : {kQueries, kKeys}) {
    const Floats factor = splat(part == kQueries ? query_factor : 1);
    for (int head = 0; head < shape_.num_heads; ++head, projected += shape_.head_size) {
      HWY_ALIGN float turned[2 / kDepth][kMaxPairs];
      for (int i = 0; i < num_pairs; i += kLanes) {
        const Floats first = hn::Mul(load(projected + i), factor);
        const Floats second = hn::Mul(load(projected + num_pairs + i), factor);
        const Floats pair[] = {hn::NegMulAdd(second, load(sines + i), hn::Mul(first, load(cosines + i))),
                               hn::MulAdd(first, load(sines + i), hn::Mul(second, load(cosines + i)))};
        for (int half = 0; half < 2 / kDepth; ++half) {
          store(to_words([&](int index) HWY_ATTR { return pair[half + index]; }), turned[half] + i);
        }
      }
      float* out = words(part, head) + word_offset(patch, shape_.head_size);
      for (const auto& half : turned) {
        for (int i = 0; i < num_pairs; ++i, out += kRows) *out = half[i];
      }
    }
  }
}

// For the kDepth patches from this one on.
void VisionAttention::keep_values(int patch, const float* projected, size_t stride) const {
  const int head_size = shape_.head_size;
  for (int head = 0; head < shape_.num_heads; ++head) {
    const float* values = projected + 2 * shape_.width + head * head_size;
    float* out = words(kValues, head) + static_cast<size_t>(patch / kDepth) * head_size;
    for (int next = 0; next < head_size; next += kLanes) {
      const int i = std::min(next, head_size - kLanes);
      store(to_words([&](int index) HWY_ATTR { return load(values + index * stride + i); }), out + i);
    }
  }
}

void VisionAttention::rotate_and_keep(PatchRange range, const FloatRows& projected) {
  pool_.for_each_in_runs(range.count, [&](int row, int) {
    keep_rotated(range.first + row, projected.row(row));
    if (row % kDepth == 0) keep_values(range.first + row, projected.row(row), projected.stride);
  });
}

void VisionAttention::attend(int head, PatchRange queries, float* out, size_t stride) const {
  RunningSoftmax softmax(words(kQueries, head), words(kKeys, head), words(kValues, head), shape_.head_size,
                         queries);
  const int first_key = queries.first - queries.first % grid_.group_patches();
  softmax.add_keys(first_key, first_key + grid_.group_patches());
  for (int lane = 0; lane < queries.count; ++lane) softmax.write(lane, out + lane * stride);
}

void VisionAttention::run(PatchRange range, const FloatRows& out) {
  tasks_.clear();
  for (int first = range.first; first < range.end(); first = tasks_.back().end()) {
    const int left_in_group = grid_.group_patches() - first % grid_.group_patches();
    tasks_.push_back({first, std::min({kTaskQueries, left_in_group, range.end() - first})});
  }
  // Head by head, so that the threads find its keys and values in their shared cache.
  const int num_tasks = static_cast<int>(tasks_.size());
  pool_.for_each(shape_.num_heads * num_tasks, [&](int index, int) {
    const int head = index / num_tasks;
    const PatchRange queries = tasks_[index % num_tasks];
    attend(head, queries, out.row(queries.first - range.first) + head * shape_.head_size, out.stride);
  });
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
