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

// In cycles. A step takes as long as decoding it does, or multiplying it.
int64_t expected_time(const Gpu& gpu, const TiledProduct& product, const ProductPlan& plan) {
  const int step_cycles = 300 + (gpu.is_hopper ? 6 : 24) * plan.tile_rows + plan.input_bytes() / 128;
  const int num_tiles = expected_row_tiles(product, plan) * plan.column_tiles();
  return int64_t{ceil_div(num_tiles, gpu.num_sms)} * (plan.num_steps + 2) * step_cycles;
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
  if (product.is_gated) {
    plan.out = {Destination::kStoreBf16, product.gated_out.bytes.values, product.gated_out.bytes.stride / 2};
  }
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
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (plan.splits = 1; plan.splits <= (product.is_gated ? 2 : 4); plan.splits *= 2) {
    if (plan.splits > 1 && columns % (plan.splits * kColumns) != 0) break;
    plan.num_steps = columns / kStepColumns / plan.splits;
    for (plan.tile_rows = kNarrowTileRows;
         plan.tile_rows <= std::min(most_tile_rows, kMostInputRows / plan.splits); plan.tile_rows *= 2) {
      const int64_t time = expected_time(gpu, product, plan);
      const bool fits = other_bytes + 3 * plan.stage_bytes() <= gpu.block_shared_bytes;
      if (time >= least_time || (!fits && best.tile_rows > 0)) continue;
      best = plan;
      least_time = time;
    }
  }

  // Two narrow blocks on an SM hide each other's latency.
  const int most_tiles = (best.dense_tiles() + product.most_tiles) * best.column_tiles();
  const bool is_paired = best.tile_rows == kNarrowTileRows && most_tiles > gpu.num_sms &&
                         other_bytes + 3 * best.stage_bytes() <= gpu.companion_shared_bytes();
  const int room = is_paired ? gpu.companion_shared_bytes() : gpu.block_shared_bytes;
  best.num_stages = std::min((room - other_bytes) / best.stage_bytes(), kMostStages);
  best.num_blocks = std::min(most_tiles, is_paired ? 2 * gpu.num_sms : gpu.num_sms);
  best.shared_bytes = std::max(other_bytes + best.num_stages * best.stage_bytes(),
                               is_paired ? 0 : gpu.exclusive_shared_bytes());
  return best;
}

}  // namespace qwick::cuda::packed
