#include "engine/memory_plan.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/byte_count.h"
#include "base/error.h"
#include "cache/cache_space.h"

namespace qwick {
namespace {

constexpr double kDefaultUtilization = 0.9;
// Of the free memory, this much stays free for the driver, libraries and the rest of the program.
constexpr size_t kMostHeadroomBytes = size_t{1} << 30;
// A slot is worth its memory if it can be given pages for about this many tokens.
constexpr int kTypicalLength = 2048;
// So that a prompt is scored at a fair pace even where there are few slots.
constexpr int kFewestLogitRows = 64;
constexpr int kFewestChosenRows = 256;
constexpr int kShortestWindow = 2;
constexpr int kMostSlots = 1 << 14;
constexpr int kMostRows = 1 << 20;

// The largest value in [lowest, highest] that `holds`, or lowest - 1. It must hold for all below one that
// does.
int largest(int lowest, int highest, const std::function<bool(int)>& holds) {
  while (lowest <= highest) {
    const int middle = lowest + (highest - lowest) / 2;
    if (holds(middle)) {
      lowest = middle + 1;
    } else {
      highest = middle - 1;
    }
  }
  return lowest - 1;
}

void check_options(const EngineOptions& options, const ModelConfig& config) {
  const auto check = [](const char* flag, std::optional<int> value, int lowest, int highest) {
    if (value && (*value < lowest || *value > highest)) {
      throw Error("{} must be between {} and {}, but is {}.", flag, lowest, highest, *value);
    }
  };
  check("--max-num-seqs", options.max_num_seqs, 1, kMostSlots);
  check("--max-num-batched-tokens", options.max_num_batched_tokens, 1, kMostRows);
  if (options.max_num_batched_tokens.value_or(kMostRows) < options.max_num_seqs.value_or(1)) {
    throw Error(
        "--max-num-batched-tokens must be at least --max-num-seqs, since each reply takes a token of "
        "every step.");
  }
  // One that is too long is refused later, once the longest that fits is known.
  if (options.max_model_len.value_or(config.max_positions) < kShortestWindow) {
    throw Error("--max-model-len must be at least {}.", kShortestWindow);
  }
  const double utilization = options.gpu_memory_utilization.value_or(1);
  if (!(utilization > 0 && utilization <= 1)) {
    throw Error("--gpu-memory-utilization must be above 0 and at most 1, but is {}.", utilization);
  }
}

class Planner {
 public:
  Planner(const Backend& backend, const ModelConfig& config, const ModelTensors& tensors,
          const EngineOptions& options)
      : backend_(backend), config_(config), tensors_(tensors), options_(options), traits_(backend.traits()) {
    const DeviceMemory memory = backend.memory();
    budget_ = memory.free_bytes - std::min(kMostHeadroomBytes, memory.free_bytes / 16);
    budget_words_ = fmt::format("{} of {} are free on {}", format_bytes(memory.free_bytes),
                                format_bytes(memory.total_bytes), traits_.description);
    const double utilization =
        options.gpu_memory_utilization.value_or(traits_.grows_on_demand ? 1 : kDefaultUtilization);
    const auto share = static_cast<size_t>(utilization * static_cast<double>(memory.total_bytes));
    if (share < budget_ && !options.kv_cache_memory_bytes) {
      budget_ = share;
      budget_words_ += fmt::format(", and --gpu-memory-utilization is {}", utilization);
    }
  }

  MemoryPlan plan() {
    choose_rows();
    const MemoryPlan smallest = with(options_.max_num_seqs.value_or(1), kShortestWindow, 1);
    check_smallest(smallest);

    const int most_slots = options_.max_num_seqs.value_or(std::min(traits_.default_num_slots, max_rows_));
    const int fewest_slots = choose_fewest_slots(smallest, most_slots);
    const int window = choose_window(fewest_slots);
    const int num_slots = largest(fewest_slots + 1, most_slots, [&](int count) {
      const bool shares_with_pages = smallest.footprint.slot_bytes > 0 && !options_.kv_cache_memory_bytes;
      const int typical_pages = shares_with_pages ? count * pages_for(std::min(window, kTypicalLength)) : 0;
      return fits(with(count, window, std::max(pages_for(window), typical_pages)));
    });

    MemoryPlan plan = with(num_slots, window, 0);
    const size_t kv_bytes = options_.kv_cache_memory_bytes.value_or(budget_ - plan.total_bytes());
    plan.num_pages = static_cast<int>(std::min({kv_bytes / std::max<size_t>(plan.footprint.page_bytes, 1),
                                                static_cast<size_t>(num_slots) * (pages_for(window) + 1),
                                                size_t{std::numeric_limits<int>::max() / kPageTokens}}));
    return plan;
  }

 private:
  MemoryPlan with(int num_slots, int window, int num_pages) const {
    const StepLimits limits{.max_rows = max_rows_,
                            .max_logit_rows = std::min(max_rows_, std::max(num_slots, kFewestLogitRows)),
                            .num_slots = num_slots,
                            .max_length = window};
    return {limits, num_pages, decoder_footprint(backend_, config_, tensors_, limits)};
  }

  bool fits(const MemoryPlan& plan) const {
    const size_t other_bytes = plan.total_bytes() - plan.kv_bytes();
    const size_t kv_bytes = options_.kv_cache_memory_bytes.value_or(plan.kv_bytes());
    return plan.kv_bytes() <= kv_bytes && other_bytes <= budget_ && kv_bytes <= budget_ - other_bytes;
  }

  // Shorter chunks cost little speed, so scratch gets no more than a quarter of what the weights leave.
  void choose_rows() {
    const int fewest_rows = options_.max_num_seqs.value_or(1);
    max_rows_ = options_.max_num_batched_tokens.value_or(std::max(traits_.default_max_rows, fewest_rows));
    if (options_.max_num_batched_tokens) return;
    for (; max_rows_ / 2 >= std::max(kFewestChosenRows, fewest_rows); max_rows_ /= 2) {
      const DecoderFootprint footprint = with(1, kShortestWindow, 0).footprint;
      if (footprint.weight_bytes + 4 * footprint.scratch_bytes <= budget_) return;
    }
  }

  void check_smallest(const MemoryPlan& smallest) const {
    if (fits(smallest)) return;
    const DecoderFootprint& footprint = smallest.footprint;
    if (footprint.weight_bytes > budget_) {
      throw Error("Not enough memory: the model's weights take {}, but only {} can be used ({}).",
                  format_bytes(footprint.weight_bytes), format_bytes(budget_), budget_words_);
    }
    const size_t kv_bytes = options_.kv_cache_memory_bytes.value_or(smallest.kv_bytes());
    if (kv_bytes < smallest.kv_bytes()) {
      throw Error("--kv-cache-memory-bytes is {}, but one page of {} tokens takes {} bytes.", kv_bytes,
                  kPageTokens, footprint.page_bytes);
    }
    const int num_slots = largest(1, smallest.limits.num_slots,
                                  [&](int count) { return fits(with(count, kShortestWindow, 1)); });
    throw Error(
        "Not enough memory: the weights take {}, scratch for {} tokens a step {}, the state of {} sequences "
        "{} "
        "and the KV cache at least {}, but only {} can be used ({}).{}",
        format_bytes(footprint.weight_bytes), max_rows_, format_bytes(footprint.scratch_bytes),
        smallest.limits.num_slots, format_bytes(smallest.state_bytes()), format_bytes(kv_bytes),
        format_bytes(budget_), budget_words_,
        num_slots > 0 ? fmt::format(" Set --max-num-seqs below {}, or leave it out.", num_slots + 1) : "");
  }

  // A window that nobody asked for leaves the slots an eighth of the memory, so that requests can still share
  // a step on a small card.
  int choose_fewest_slots(const MemoryPlan& smallest, int most_slots) const {
    if (options_.max_num_seqs || options_.max_model_len) return smallest.limits.num_slots;
    const size_t allowance = smallest.total_bytes() + (budget_ - smallest.total_bytes()) / 8;
    return largest(2, most_slots, [&](int count) {
      const MemoryPlan plan = with(count, kShortestWindow, 1);
      return fits(plan) && plan.total_bytes() <= allowance;
    });
  }

  int choose_window(int num_slots) const {
    const int longest = largest(kShortestWindow, config_.max_positions,
                                [&](int window) { return fits(with(num_slots, window, pages_for(window))); });
    const int window = options_.max_model_len.value_or(longest);
    if (window > config_.max_positions) {
      throw Error(
          "--max-model-len is {}, but the model's own window is {} tokens. The largest that can be served "
          "here is {}.",
          window, config_.max_positions, longest);
    }
    if (window > longest) {
      throw Error(
          "Not enough memory for --max-model-len {}: the largest that fits is {} ({}).", window, longest,
          options_.kv_cache_memory_bytes ? "--kv-cache-memory-bytes limits the KV cache" : budget_words_);
    }
    return window;
  }

  const Backend& backend_;
  const ModelConfig& config_;
  const ModelTensors& tensors_;
  const EngineOptions& options_;
  const BackendTraits traits_;
  size_t budget_ = 0;
  std::string budget_words_;  // where the budget comes from
  int max_rows_ = 0;
};

}  // namespace

MemoryPlan plan_memory(const Backend& backend, const ModelConfig& config, const ModelTensors& tensors,
                       const EngineOptions& options) {
  check_options(options, config);
  return Planner(backend, config, tensors, options).plan();
}

void log_memory_plan(const MemoryPlan& plan, const Backend& backend, const ModelConfig& config) {
  const BackendTraits traits = backend.traits();
  const StepLimits& limits = plan.limits;
  spdlog::info("Device: {}, {} free", traits.description, format_bytes(backend.memory().free_bytes));
  spdlog::info(
      "Window: {} tokens{}; up to {} sequences and {} tokens a step", limits.max_length,
      limits.max_length < config.max_positions ? fmt::format(" of the model's {}", config.max_positions) : "",
      limits.num_slots, limits.max_rows);
  spdlog::info("Memory: weights {}, scratch {}, recurrent state {}, KV cache {} for {} tokens{}",
               format_bytes(plan.footprint.weight_bytes), format_bytes(plan.footprint.scratch_bytes),
               format_bytes(plan.state_bytes()), format_bytes(plan.kv_bytes()), plan.num_pages * kPageTokens,
               traits.grows_on_demand ? " (state and cache are taken only as they are used)" : "");
}

}  // namespace qwick
