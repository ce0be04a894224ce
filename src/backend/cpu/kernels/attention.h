#pragma once

#include <vector>

#include "backend/cpu/kernels/simd.h"
#include "backend/cpu/resources.h"
#include "backend/cpu/step_state.h"
#include "base/thread_pool.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// QK norm, RoPE, cache write, causal attention and the output gate.
class Attention {
 public:
  Attention(const ModelConfig& config, const StepLimits& limits, const StepState& step, ThreadPool& pool);
  static size_t scratch_bytes(int num_threads);

  // Shares out the work of the step that has just begun, for all layers.
  void plan();
  void cache_keys(const FloatRows& projected, const AttentionWeights& weights,
                  const LazyCache<KvCache>& cache);
  void run(const FloatRows& projected, const AttentionWeights& weights, const LazyCache<KvCache>& cache,
           const FloatRows& out);

 private:
  struct Layer;
  struct Softmax;

  // New tokens that go to one page.
  struct Write {
    int first_row = 0;
    int num_rows = 0;
  };
  // Queries that share a key head, against some pages. A sequence's queries are numbered by row, then by
  // head.
  struct Task {
    const ResolvedSequence* sequence = nullptr;
    int kv_head = 0;
    int first_query = 0;
    int num_queries = 0;
    int first_page = 0;
    int end_page = 0;
    int partial = -1;  // where the result waits to be merged; -1 if the task covers the whole context

    int64_t cost() const;
  };
  // A task that was split, and the partial results of its pieces.
  struct Merge {
    Task task;
    int num_partials = 0;
  };

  int group_size() const { return shape_.num_heads / shape_.num_kv_heads; }
  int row_of(const Task& task, int query) const {
    return task.sequence->first_row + (task.first_query + query) / group_size();
  }
  int head_of(const Task& task, int query) const {
    return task.kv_head * group_size() + (task.first_query + query) % group_size();
  }
  std::byte* keys_of(const Layer& layer, int slot, int page_index, int kv_head) const;

  void split_long_tasks();
  void norm_and_rotate(const float* head, const float* gains, float factor, int row, float* out) const;
  template <typename Format>
  void write_cache(const Layer& layer, const Write& write, int kv_head) const;
  void attend(const Layer& layer, const Task& task, Softmax& softmax) const;
  void write_output(const Layer& layer, const Task& task, std::span<const Softmax> partials,
                    const FloatRows& rows) const;

  AttentionShape shape_;
  float epsilon_;
  WeightFormat format_;  // of the cache
  const StepState& step_;
  ThreadPool& pool_;
  std::vector<Write> writes_;
  std::vector<Task> tasks_;
  std::vector<Merge> merges_;
  Buffer<Softmax> softmaxes_;  // one for each thread, then the partial results
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
