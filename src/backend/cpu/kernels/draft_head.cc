#include "backend/cpu/kernels/draft_head.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {
namespace {

constexpr WeightFormat kCoarse = WeightFormat::kQ2K;
constexpr int kPanelsARow = 128;
constexpr int kFewestOutputs = 32768;

}  // namespace

std::optional<StoredMatrix> DraftHead::coarse_view(const StoredMatrix& head) {
  const StoredRows& rows = head.parts.front();
  if (head.parts.size() > 1 || !rows.can_round_to_q2_k() || rows.stays_mapped || rows.rows < kFewestOutputs) {
    return std::nullopt;
  }
  const StoredRows coarse = rows.rounded_to(kCoarse);
  if (3 * coarse.bytes() > 2 * rows.bytes()) return std::nullopt;
  return StoredMatrix{{coarse}};
}

DraftHead::DraftHead(const StoredMatrix& coarse, const PackedMatrix& exact, Extensions extensions,
                     ThreadPool& pool)
    : PackedMatrix(coarse, extensions, pool),
      exact_(exact),
      num_outputs_(coarse.rows()),
      peaks_(static_cast<size_t>(pool.num_threads()) * num_panels()),
      is_wanted_(num_panels()) {
  wanted_.reserve(num_panels());
}

void DraftHead::refine(const Operand& in, const FloatRows& logits, ThreadPool& pool) const {
  pool.for_each(in.num_rows(), [&](int row, int thread) HWY_ATTR {
    const std::span peaks =
        std::span(peaks_).subspan(static_cast<size_t>(thread) * num_panels(), num_panels());
    for (int panel = 0; panel < num_panels(); ++panel) {
      const float* values = logits.row(row) + std::min(panel * kPanelWidth, num_outputs_ - kPanelWidth);
      Floats largest = load(values);
      for (int i = kLanes; i < kPanelWidth; i += kLanes) largest = hn::Max(largest, load(values + i));
      const float peak = hn::ReduceMax(kFloats, largest);
      peaks[panel] = {std::isnan(peak) ? 0 : peak, panel};
    }
    std::partial_sort(peaks.begin(), peaks.begin() + kPanelsARow, peaks.end(), std::greater());
    for (const auto& [peak, panel] : peaks.first(kPanelsARow))
      is_wanted_[panel].store(true, std::memory_order_relaxed);
  });

  wanted_.clear();
  for (int panel = 0; panel < num_panels(); ++panel) {
    if (!is_wanted_[panel].load(std::memory_order_relaxed)) continue;
    is_wanted_[panel].store(false, std::memory_order_relaxed);
    wanted_.push_back(panel);
  }
  const int count = static_cast<int>(wanted_.size());
  pool.for_each_in_runs(count, [&](int index, int) {
    const int panels_to_next = index + 1 < count ? wanted_[index + 1] - wanted_[index] : 0;
    project_block(in, {exact_, 0, panels_to_next}, {0, in.num_rows(), wanted_[index], 1},
                  {logits.row(0), logits.stride});
  });
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
