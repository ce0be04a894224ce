#include "engine/rank_counts.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "checkpoint/model_slice.h"
#include "engine/memory_plan.h"

namespace qwick {
namespace {

// Such as "1, 2 or 4"; empty if none does.
std::string list_counts(const std::function<bool(int)>& fits) {
  std::vector<int> counts;
  std::ranges::copy_if(kRankCounts, std::back_inserter(counts), fits);
  if (counts.size() <= 1) return fmt::format("{}", fmt::join(counts, ""));
  return fmt::format("{} or {}", fmt::join(counts.begin(), counts.end() - 1, ", "), counts.back());
}

}  // namespace

void check_cards(int num_ranks, int num_cards) {
  if (num_ranks <= num_cards) return;
  throw Error("--tensor-parallel-size {} needs a card for each rank, but they have {} in all. Use {}",
              num_ranks, num_cards, list_counts([&](int count) { return count <= num_cards; }));
}

void check_rank_count(const Backend& backend, const ModelConfig& config, const ModelTensors& tensors,
                      bool keeps_experts_whole, int num_ranks, int num_cards) {
  const auto fault_of = [&](int count) -> std::string {
    try {
      const ModelSlice largest = slice_model(config, tensors, {0, count}, keeps_experts_whole);
      // A CPU leaves what does not fit in the files.
      if (backend.traits().has_own_memory) plan_memory(backend, largest.config, largest.tensors, {});
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  std::string fault = fault_of(num_ranks);
  if (fault.empty()) return;
  if (fault.ends_with('.')) fault.pop_back();
  const std::string here =
      list_counts([&](int count) { return count <= num_cards && fault_of(count).empty(); });
  const std::string anywhere = list_counts([&](int count) { return fault_of(count).empty(); });
  throw Error("--tensor-parallel-size {} does not fit this model: {}. {}", num_ranks, fault,
              !here.empty()       ? "Use " + here
              : !anywhere.empty() ? fmt::format("It needs {} such cards", anywhere)
                                  : "No size fits on such cards");
}

}  // namespace qwick
