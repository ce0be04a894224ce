#include "engine/memory_plan.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "backend/ranks.h"
#include "base/byte_count.h"
#include "base/error.h"
#include "base/host_limits.h"
#include "engine/picture.h"
#include "model/vision_tower.h"

namespace qwick {
namespace {

// By default the last tenth of a card is left to others, unless the weights would then leave less than this.
constexpr double kDefaultUtilization = 0.9;
constexpr size_t kAmpleBytes = size_t{8} << 30;
// Of the free memory, this much stays free for the driver, libraries and the rest of the program.
constexpr size_t kMostHeadroomBytes = size_t{1} << 30;
// A slot is worth its memory if it can be given pages for about this many tokens.
constexpr int kTypicalLength = 2048;
// So that a prompt is scored at a fair pace even where there are few slots.
constexpr int kFewestLogitRows = 64;
// Beyond this many rows a step is bound by its products, and drafts no longer pay.
constexpr int kMostPayingRows = 512;
// One conversation's: after the system block, the question, the last header and the reply.
constexpr int kFewestSnapshotSlots = 4;
constexpr int kMostSnapshotSlots = 128;
constexpr int kMostCachedWindows = 64;
// The prefix cache's default share of the host is a quarter of what is free, up to these.
constexpr size_t kMostResidentBytes = size_t{8} << 30;
constexpr size_t kMostSpilledBytes = size_t{32} << 30;
constexpr int kFewestChosenRows = 256;
constexpr int kShortestWindow = 2;
constexpr int kMostSlots = 1 << 14;
constexpr int kMostRows = 1 << 20;
constexpr int kFewSequences = 4;
// A megapixel, in which a screenshot can still be read.
constexpr int kFewestChosenPictureTokens = 1024;
constexpr int kMostPictureTokens = 1 << 16;
constexpr size_t kMostPictureCacheBytes = size_t{2} << 30;
// A CPU's chunks would be too short to use it well if it kept to a GPU's pause.
constexpr double kGpuPauseSeconds = 0.1;
constexpr double kCpuPauseSeconds = 0.5;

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
  check("num_speculative_tokens", options.speculation.value_or(Speculation()).num_drafts, 1, kMaxDrafts);
  check("--max-num-batched-tokens", options.max_num_batched_tokens, 1, kMostRows);
  check("--max-picture-tokens", options.max_picture_tokens, 1, kMostPictureTokens);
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
          const EngineOptions& options, const VisionConfig* tower, const Speculation& speculation,
          bool has_mtp_layer)
      : backend_(backend),
        config_(config),
        tensors_(tensors),
        options_(options),
        tower_(tower),
        traits_(backend.traits()),
        speculation_(speculation),
        has_mtp_layer_(has_mtp_layer) {
    const DeviceMemory memory = backend.memory();
    budget_ = memory.free_bytes - std::min(kMostHeadroomBytes, memory.free_bytes / 16);
    budget_words_ = fmt::format("{} of {} are free on {}", format_bytes(memory.free_bytes),
                                format_bytes(memory.total_bytes), traits_.description);
    const double ample =
        static_cast<double>(weight_bytes() + kAmpleBytes) / static_cast<double>(memory.total_bytes);
    const double utilization = options.gpu_memory_utilization.value_or(
        traits_.grows_on_demand ? 1 : std::max(kDefaultUtilization, ample));
    const auto share = static_cast<size_t>(utilization * static_cast<double>(memory.total_bytes));
    if (share < budget_ && !options.kv_cache_memory_bytes) {
      budget_ = share;
      budget_words_ += fmt::format(", and --gpu-memory-utilization is {:.3}", utilization);
    }
  }

  MemoryPlan plan() {
    if (tower_ != nullptr) choose_vision();
    choose_rows();
    const MemoryPlan smallest = with(options_.max_num_seqs.value_or(1), kShortestWindow, 1);
    check_smallest(smallest);
    const bool has_state = smallest.footprint.slot_bytes > 0;
    const bool has_snapshots = has_state && options_.enable_prefix_caching;
    if (has_snapshots && !options_.max_model_len) {
      add_snapshot_slots(smallest, kFewestSnapshotSlots, spare_bytes(smallest) / 16);
    }

    const int most_sequences = options_.max_num_seqs.value_or(std::min(traits_.default_num_slots, max_rows_));
    const int fewest_sequences = choose_fewest_sequences(smallest, most_sequences);
    const int window = choose_window(fewest_sequences);
    const auto with_typical_pages = [&](int count) {
      const bool shares_with_pages = has_state && !options_.kv_cache_memory_bytes;
      const int typical_pages = shares_with_pages ? count * pages_for(std::min(window, kTypicalLength)) : 0;
      return with(count, window, std::max(pages_for(window), typical_pages));
    };
    const int num_sequences = largest(fewest_sequences + 1, most_sequences,
                                      [&](int count) { return fits(with_typical_pages(count)); });

    const size_t cache_bytes = choose_cache_bytes(smallest);
    if (const MemoryPlan typical = with_typical_pages(num_sequences); has_snapshots && fits(typical)) {
      const size_t most_bytes = spare_bytes(typical) / 4;
      add_snapshot_slots(typical, kMostSnapshotSlots,
                         traits_.grows_on_demand ? std::min(most_bytes, cache_bytes) : most_bytes);
    }
    MemoryPlan plan = with(num_sequences, window, 0);
    size_caches(plan, cache_bytes);
    if (!options_.max_picture_tokens) plan.max_picture_tokens = std::min(plan.max_picture_tokens, window / 2);
    return plan;
  }

 private:
  MemoryPlan with(int num_sequences, int window, int num_pages) const {
    const StepLimits limits{.max_rows = max_rows_,
                            .max_logit_rows = std::min(max_rows_, num_logit_rows(num_sequences)),
                            .num_slots = num_sequences + num_snapshot_slots_,
                            .max_length = window,
                            .kv_format = options_.kv_format,
                            .has_mtp_layer = has_mtp_layer_,
                            .has_vision = tower_ != nullptr};
    const DecoderFootprint footprint = footprint_of(limits);
    return {limits,
            num_sequences,
            {limits.num_slots, num_pages, footprint.slot_bytes, footprint.page_bytes,
             options_.enable_prefix_caching},
            speculation_,
            footprint,
            max_picture_tokens_,
            vision_,
            traits_.has_own_memory ? kGpuPauseSeconds : kCpuPauseSeconds};
  }

  DecoderFootprint footprint_of(const StepLimits& limits) const {
    DecoderFootprint footprint = decoder_footprint(backend_, config_, tensors_, limits);
    footprint.weight_bytes += vision_.weight_bytes;
    return footprint;
  }

  size_t weight_bytes() const {
    return footprint_of({1, 1, 1, kShortestWindow, options_.kv_format, has_mtp_layer_}).weight_bytes;
  }

  // A picture is scaled down to the cap, so by default encoding gets no more than an eighth of what the
  // weights leave.
  void choose_vision() {
    vision_ = {tower_->shape.output_width, vision_weight_bytes(*tower_)};
    const auto scratch_bytes = [&](int num_tokens) {
      return backend_.vision_bytes(tower_->shape, kTokenPatches * num_tokens);
    };
    int most = static_cast<int>(
        std::clamp<int64_t>(tower_->max_picture_pixels / kTokenSide / kTokenSide, 1, kMostPictureTokens));
    if (traits_.default_max_picture_tokens > 0) most = std::min(most, traits_.default_max_picture_tokens);
    most = std::min(most, options_.max_model_len.value_or(config_.max_positions) / 2);
    const size_t spare = budget_ - std::min(budget_, weight_bytes());
    while (most / 2 >= kFewestChosenPictureTokens && 8 * scratch_bytes(most) > spare) most /= 2;
    max_picture_tokens_ = options_.max_picture_tokens.value_or(most);
    vision_.scratch_bytes = scratch_bytes(max_picture_tokens_);

    const size_t host_bytes = traits_.has_own_memory ? host_memory().free_bytes : spare;
    vision_.cache_bytes = std::max(std::min(host_bytes / 16, kMostPictureCacheBytes),
                                   2 * unready_bytes(max_picture_tokens_, vision_.width));
    const size_t shared_bytes = traits_.has_own_memory ? 0 : vision_.cache_bytes;
    budget_ -= std::min(budget_, shared_bytes);
    budget_words_ += fmt::format("; --language-model-only would save {}",
                                 format_bytes(vision_.weight_bytes + vision_.scratch_bytes + shared_bytes));
  }

  int num_logit_rows(int num_sequences) const {
    const auto [method, num_drafts] = speculation_;
    const int num_rows = std::max(num_sequences, kFewestLogitRows);
    if (method == DraftMethod::kOff) return num_rows;
    const int with_drafts = num_sequences * (num_drafts + 1);
    return std::max(num_rows,
                    method == DraftMethod::kAuto ? std::min(with_drafts, kMostPayingRows) : with_drafts);
  }

  // The plan must fit.
  size_t spare_bytes(const MemoryPlan& plan) const {
    return budget_ - (plan.total_bytes() - plan.kv_bytes()) -
           options_.kv_cache_memory_bytes.value_or(plan.kv_bytes());
  }

  void add_snapshot_slots(const MemoryPlan& plan, int most_slots, size_t most_bytes) {
    num_snapshot_slots_ += largest(1, most_slots, [&](int count) {
      MemoryPlan larger = plan;
      larger.limits.num_slots += count;
      larger.footprint = footprint_of(larger.limits);
      return larger.total_bytes() <= plan.total_bytes() + most_bytes;
    });
  }

  size_t choose_cache_bytes(const MemoryPlan& smallest) const {
    if (!options_.enable_prefix_caching) return 0;
    if (traits_.has_own_memory) {
      const Ranks* ranks = backend_.ranks();
      const size_t free_bytes =
          host_memory().free_bytes / (ranks != nullptr ? ranks->rank_on_machine().count : 1);
      if (options_.prefix_cache_bytes.value_or(0) > free_bytes) {
        throw Error("--prefix-cache-bytes is {}, but the host has only {} free{}.",
                    format_bytes(options_.prefix_cache_bytes.value_or(0)), format_bytes(free_bytes),
                    ranks != nullptr ? " for each rank" : "");
      }
      return options_.prefix_cache_bytes.value_or(std::min(free_bytes / 4, kMostSpilledBytes));
    }
    const size_t spare = budget_ - smallest.total_bytes();
    return std::min(options_.prefix_cache_bytes.value_or(std::min(spare / 4, kMostResidentBytes)), spare);
  }

  void size_caches(MemoryPlan& plan, size_t cache_bytes) const {
    CacheSizes& cache = plan.cache;
    const auto count = [](size_t bytes, size_t bytes_of_each) {
      return std::min<size_t>(bytes / std::max<size_t>(bytes_of_each, 1),
                              std::numeric_limits<int>::max() / kPageTokens);
    };
    // Pages that no number of sequences could fill are of use only to the prefix cache.
    const size_t window_pages = pages_for(plan.limits.max_length) + 1;
    size_t useful_pages = plan.max_sequences * window_pages;
    if (traits_.grows_on_demand) {
      cache.max_idle_bytes = cache_bytes;
      useful_pages += count(cache_bytes, cache.page_bytes);
    } else if (cache.keeps_prefixes) {
      useful_pages += kMostCachedWindows * window_pages;
    }
    const size_t kv_bytes = options_.kv_cache_memory_bytes.value_or(budget_ - plan.total_bytes());
    cache.num_pages = static_cast<int>(std::min(count(kv_bytes, cache.page_bytes), useful_pages));
    if (!traits_.has_own_memory) return;
    if (cache.slot_bytes > 0)
      cache.num_host_slots = static_cast<int>(count(cache_bytes / 3, cache.slot_bytes));
    cache.num_host_pages =
        static_cast<int>(count(cache_bytes - cache.num_host_slots * cache.slot_bytes, cache.page_bytes));
    plan.limits.num_host_slots = cache.num_host_slots;
    plan.limits.num_host_pages = cache.num_host_pages;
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
      const bool has_idle_cards = config_.rank.count == 1 && traits_.num_cards > 1;
      throw Error("Not enough memory: the model's weights take {}, but only {} can be used ({}).{}",
                  format_bytes(footprint.weight_bytes), format_bytes(budget_), budget_words_,
                  has_idle_cards ? " qwick serve --tensor-parallel-size shares them among the cards." : "");
    }
    const size_t kv_bytes = options_.kv_cache_memory_bytes.value_or(smallest.kv_bytes());
    if (kv_bytes < smallest.kv_bytes()) {
      throw Error("--kv-cache-memory-bytes is {}, but one page of {} tokens takes {} bytes.", kv_bytes,
                  kPageTokens, footprint.page_bytes);
    }
    const int num_slots =
        largest(1, smallest.max_sequences, [&](int count) { return fits(with(count, kShortestWindow, 1)); });
    throw Error(
        "Not enough memory: the weights take {}, scratch for {} tokens a step {}, the state of {} sequences "
        "{} "
        "and the KV cache at least {}, but only {} can be used ({}).{}",
        format_bytes(footprint.weight_bytes), max_rows_, format_bytes(footprint.scratch_bytes),
        smallest.max_sequences, format_bytes(smallest.state_bytes()), format_bytes(kv_bytes),
        format_bytes(budget_), budget_words_,
        num_slots > 0 ? fmt::format(" Set --max-num-seqs below {}, or leave it out.", num_slots + 1) : "");
  }

  // A window that nobody asked for leaves the slots an eighth of the memory, or a quarter for the first few,
  // so that requests can still share a step on a small card.
  int choose_fewest_sequences(const MemoryPlan& smallest, int most_sequences) const {
    if (options_.max_num_seqs || options_.max_model_len) return smallest.max_sequences;
    const size_t spare = budget_ - smallest.total_bytes();
    return largest(2, most_sequences, [&](int count) {
      const MemoryPlan plan = with(count, kShortestWindow, 1);
      return fits(plan) &&
             plan.total_bytes() <= smallest.total_bytes() + spare / (count <= kFewSequences ? 4 : 8);
    });
  }

  int choose_window(int num_sequences) const {
    const int longest = largest(kShortestWindow, config_.max_positions, [&](int window) {
      return fits(with(num_sequences, window, pages_for(window)));
    });
    const int window = options_.max_model_len.value_or(longest);
    if (window > config_.max_positions) {
      throw Error(
          "--max-model-len is {}, but the model's own window is {} tokens. The largest that can be served "
          "here is {}. --yarn-factor stretches the model's window.",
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
  const VisionConfig* tower_;
  const BackendTraits traits_;
  const Speculation speculation_;
  const bool has_mtp_layer_;
  size_t budget_ = 0;
  std::string budget_words_;  // where the budget comes from
  int max_picture_tokens_ = 0;
  VisionPlan vision_;
  int max_rows_ = 0;
  int num_snapshot_slots_ = 0;  // beyond one for each sequence
};

std::string describe_cache(const MemoryPlan& plan, const BackendTraits& traits) {
  const CacheSizes& cache = plan.cache;
  if (!cache.keeps_prefixes) return "off";
  std::string text = traits.grows_on_demand ? "up to " + format_bytes(cache.max_idle_bytes)
                                            : "whatever memory running sequences leave";
  if (cache.slot_bytes > 0) {
    text += fmt::format(", with snapshots of {} in {} slots and any idle ones",
                        format_bytes(cache.slot_bytes), cache.num_slots - plan.max_sequences);
  }
  const size_t host_bytes = cache.num_host_slots * cache.slot_bytes + cache.num_host_pages * cache.page_bytes;
  if (host_bytes > 0) text += fmt::format("; it spills to up to {} on the host", format_bytes(host_bytes));
  return text;
}

std::string describe_speculation(const MemoryPlan& plan, const ModelTensors& tensors) {
  const auto [method, num_drafts] = plan.speculation;
  if (method == DraftMethod::kOff) return "off";
  if (method == DraftMethod::kMtp) return fmt::format("{} drafts from the MTP head", num_drafts);
  if (method == DraftMethod::kCopy) return fmt::format("{} drafts copied from the context", num_drafts);
  if (plan.limits.has_mtp_layer) return "drafts from the MTP head and from the context, where they pay";
  return fmt::format("drafts copied from the context, where they pay ({})",
                     tensors.mtp ? "the MTP layer does not fit" : "the checkpoint has no MTP weights");
}

bool has_kv_scales(const ModelTensors& tensors) {
  return std::ranges::any_of(tensors.layers, [](const LayerTensors& layer) {
    const auto* attention = std::get_if<AttentionTensors>(&layer.mixer);
    return attention != nullptr && attention->key_scale;
  });
}

}  // namespace

MemoryPlan plan_memory(const Backend& backend, const ModelConfig& config, const ModelTensors& tensors,
                       const EngineOptions& options, const VisionConfig* vision) {
  check_options(options, config);
  const bool sees = vision != nullptr && !options.language_model_only;
  Speculation speculation = options.speculation.value_or(Speculation());
  if (speculation.method == DraftMethod::kMtp && !tensors.mtp) speculation = {};
  const auto plan = [&](bool has_mtp_layer) {
    return Planner(backend, config, tensors, options, sees ? vision : nullptr, speculation, has_mtp_layer)
        .plan();
  };
  if (speculation.method == DraftMethod::kAuto && tensors.mtp) {
    // Nobody asked for the MTP layer, so it gives way to what they did ask for, and to most of the window.
    const MemoryPlan without = plan(false);
    try {
      const MemoryPlan with = plan(true);
      return 2 * int64_t{with.limits.max_length} >= without.limits.max_length ? with : without;
    } catch (const Error&) {
      return without;
    }
  }
  return plan(speculation.method == DraftMethod::kMtp);
}

void log_memory_plan(const MemoryPlan& plan, const Backend& backend, const ModelConfig& config,
                     const ModelTensors& tensors) {
  const BackendTraits traits = backend.traits();
  const StepLimits& limits = plan.limits;
  if (const FeedForwardShape& shape = config.feed_forward; config.rank.count > 1) {
    spdlog::info("Ranks: {}{}; the memory below is that of each", config.rank.count,
                 shape.num_experts == 0 ? ""
                 : shape.holds_all()    ? ", with a slice of every expert"
                                        : ", with whole experts");
  }
  spdlog::info("Device: {}, {} free", traits.description, format_bytes(backend.memory().free_bytes));
  spdlog::info(
      "Window: {} tokens{}; up to {} sequences and {} tokens a step", limits.max_length,
      limits.max_length < config.max_positions ? fmt::format(" of the model's {}", config.max_positions) : "",
      plan.max_sequences, limits.max_rows);
  spdlog::info("Memory: weights {}, scratch {}, recurrent state {}, KV cache {} for {} tokens{}",
               format_bytes(plan.footprint.weight_bytes), format_bytes(plan.footprint.scratch_bytes),
               format_bytes(plan.state_bytes()), format_bytes(plan.kv_bytes()),
               plan.cache.num_pages * kPageTokens,
               traits.grows_on_demand ? " (state and cache are taken only as they are used)" : "");
  if (limits.kv_format == KvFormat::kFp8) {
    spdlog::info("KV cache: FP8, {}", has_kv_scales(tensors) ? "with the checkpoint's scales"
                                                             : "unscaled, as the checkpoint has no scales");
  }
  if (limits.has_vision) {
    spdlog::info(
        "Pictures: scaled down to {} tokens at most, which --max-picture-tokens changes{}; the tower has {} "
        "of the weights, {} of scratch and up to {} of embeddings on the host",
        plan.max_picture_tokens, traits.has_own_memory ? "" : " (on a CPU a whole photo takes minutes)",
        format_bytes(plan.vision.weight_bytes), format_bytes(plan.vision.scratch_bytes),
        format_bytes(plan.vision.cache_bytes));
  }
  spdlog::info("Prefix cache: {}", describe_cache(plan, traits));
  spdlog::info("Speculation: {}", describe_speculation(plan, tensors));
}

}  // namespace qwick
