#include "backend/cuda/integer_plan.h"

#include <algorithm>
#include <limits>

namespace qwick::cuda::packed {
namespace {

// The tiles' rows, with the experts taken as evenly used.
int expected_row_tiles(const TiledProduct& product, const ProductPlan& plan) {
  if (product.tiles == nullptr) return plan.dense_tiles();
  const int num_used = std::min(product.num_grouped_rows, product.grouped[0].weights.rows / product.width);
  return plan.dense_tiles() + std::max(num_used, product.num_grouped_rows / plan.tile_rows);
}

// Two narrow blocks on an SM hide each other's latency.
bool can_pair(const Gpu& gpu, const ProductPlan& plan, int other_bytes) {
  return plan.tile_rows == kNarrowTileRows &&
         other_bytes + 3 * plan.stage_bytes() <= gpu.companion_shared_bytes();
}

// In cycles, roughly. A step waits for its own latency, for the SM's other block, or for memory.
double expected_time(const Gpu& gpu, const TiledProduct& product, const ProductPlan& plan, int other_bytes) {
  constexpr double kBytesACycle = 13;  // for each SM
  constexpr int kTileSteps = 3;        // what starting and ending a tile cost
  // A block alone, and what it takes of its SM.
  const double multiplying = (gpu.is_hopper ? 8 : 24) * plan.tile_rows;
  const double latency = 850 + multiplying / 2 + 40 * plan.splits;
  const double busy = 450 + multiplying / 2 + 40 * plan.splits;
  const Weights& weights = plan.weights[product.tiles != nullptr][0];
  const double weight_bytes =
      kPanels * kRows * kStepColumns * static_cast<double>(weights.row_bytes) / weights.columns();
  const auto round_time = [&](int num_blocks) {
    const double memory = num_blocks * weight_bytes / (product.tiles != nullptr ? 1 : plan.dense_tiles()) /
                          (kBytesACycle * gpu.num_sms);
    return (plan.num_steps + kTileSteps) *
           std::max({latency, multiplying, busy * ceil_div(num_blocks, gpu.num_sms), memory});
  };
  const int num_tiles = expected_row_tiles(product, plan) * plan.column_tiles();
  const int at_once = can_pair(gpu, plan, other_bytes) ? 2 * gpu.num_sms : gpu.num_sms;
  const int num_rounds = (num_tiles - 1) / at_once;
  return num_rounds * round_time(at_once) + round_time(num_tiles - num_rounds * at_once);
}

}  // namespace

ProductPlan plan_product(const Gpu& gpu, const TiledProduct& product, int other_bytes) {
  ProductPlan plan{.in = product.in.bytes,
                   .sources = product.sources,
                   .tiles = product.tiles,
                   .num_tiles = product.num_tiles,
                   .out = product.out,
                   .width = product.width,
                   .num_dense_rows = product.num_dense_rows,
                   .is_gated = product.is_gated};
  const auto add = [&](const Segment* segments, Weights* panels) {
    for (int panel = 0; panel < 2; ++panel) {
      const Weights& weights = panels[panel] = segments[product.is_gated ? panel : 0].weights;
      const int bytes =
          is_packed(weights.format) ? weights.header_bytes + weights.step_bytes() : kRows * kStripBytes;
      plan.panel_bytes = std::max(plan.panel_bytes, round_up(bytes, 64));
      plan.points.add(weights);
    }
  };
  if (product.num_dense_rows > 0) add(product.dense, plan.weights[0]);
  if (product.tiles != nullptr) add(product.grouped, plan.weights[1]);
  other_bytes += plan.points.bytes;

  const int columns = product.any_weights().columns();
  const int most_tile_rows = gpu.is_hopper ? kMostInputRows : kMostInputRows / 2;
  ProductPlan best;
  double least_time = std::numeric_limits<double>::max();
  for (plan.splits = 1; plan.splits <= (product.is_gated ? 2 : 4); plan.splits *= 2) {
    if (plan.splits > 1 && columns % (plan.splits * kColumns) != 0) break;
    plan.num_steps = columns / kStepColumns / plan.splits;
    for (plan.tile_rows = kNarrowTileRows;
         plan.tile_rows <= std::min(most_tile_rows, kMostInputRows / plan.splits); plan.tile_rows *= 2) {
      const double time = expected_time(gpu, product, plan, other_bytes);
      const bool fits = other_bytes + 3 * plan.stage_bytes() <= gpu.block_shared_bytes;
      if (time >= least_time || (!fits && best.tile_rows > 0)) continue;
      best = plan;
      least_time = time;
    }
  }

  const int most_tiles = (best.dense_tiles() + product.most_tiles) * best.column_tiles();
  const bool is_paired = most_tiles > gpu.num_sms && can_pair(gpu, best, other_bytes);
  const int room = is_paired ? gpu.companion_shared_bytes() : gpu.block_shared_bytes;
  best.num_stages = std::min((room - other_bytes) / best.stage_bytes(), kMostStages);
  best.num_blocks = std::min(most_tiles, is_paired ? 2 * gpu.num_sms : gpu.num_sms);
  best.shared_bytes = std::max(other_bytes + best.num_stages * best.stage_bytes(),
                               is_paired ? 0 : gpu.exclusive_shared_bytes());
  return best;
}

}  // namespace qwick::cuda::packed
