#include "model/mapped_weights.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "base/byte_count.h"

namespace qwick {
namespace {

// What weights must leave for scratch and caches: a quarter of the free memory, up to this.
constexpr size_t kMostSpareBytes = size_t{2} << 30;

// The main model's matrices, in the order in which they give way.
std::vector<StoredMatrix*> by_rising_use(ModelTensors& tensors) {
  std::vector<StoredMatrix*> rarely;
  std::vector<StoredMatrix*> always;
  const auto add = [](FeedForwardTensors& network, std::vector<StoredMatrix*>& list) {
    list.insert(list.end(), {&network.gate, &network.up, &network.down});
  };
  if (tensors.head) rarely.push_back(&tensors.embedding);
  for (LayerTensors& layer : tensors.layers) {
    std::visit([&](auto& mixer) { always.insert(always.end(), {&mixer.input, &mixer.output}); }, layer.mixer);
    if (auto* experts = std::get_if<ExpertTensors>(&layer.feed_forward)) {
      add(experts->routed, rarely);
      add(experts->shared, always);
      always.push_back(&experts->router);
    } else {
      add(std::get<FeedForwardTensors>(layer.feed_forward), always);
    }
  }
  always.push_back(tensors.head ? &*tensors.head : &tensors.embedding);
  rarely.insert(rarely.end(), always.begin(), always.end());
  return rarely;
}

}  // namespace

ModelTensors leave_mapped_if_short(const Backend& backend, ModelTensors tensors) {
  if (!backend.traits().reads_mapped_weights) return tensors;
  const std::vector<StoredMatrix*> matrices = by_rising_use(tensors);
  size_t loaded_bytes = 0;
  for (const StoredMatrix* matrix : matrices) loaded_bytes += backend.matrix_bytes(*matrix);

  const size_t free_bytes = backend.memory().free_bytes;
  const size_t room = free_bytes - std::min(free_bytes / 4, kMostSpareBytes);
  size_t mapped_bytes = 0;
  for (StoredMatrix* matrix : matrices) {
    // The system needs room to cache the mapped weights that are in use.
    if (loaded_bytes + std::min(mapped_bytes, room) / 2 <= room) break;
    if (!std::ranges::all_of(matrix->parts, [](const StoredRows& part) { return part.file != nullptr; }))
      continue;
    loaded_bytes -= backend.matrix_bytes(*matrix);
    mapped_bytes += matrix->bytes();
    for (StoredRows& part : matrix->parts) part.stays_mapped = true;
  }
  if (mapped_bytes > 0) {
    spdlog::warn(
        "Only {} of memory are free, so {} of the weights stay in their file and are read as they are used. "
        "That is slower.",
        format_bytes(free_bytes), format_bytes(mapped_bytes));
  }
  return tensors;
}

}  // namespace qwick
