#pragma once

// Sorts a step's (row, choice) pairs by expert for the grouped products, and sums their results again.

#include "backend/cuda/step.h"
#include "backend/cuda/tiled_product.h"

namespace qwick::cuda {

struct RoutedPair {
  int32_t expert = 0;
  int32_t place = 0;  // among the expert's pairs; once sorted, its row in the grouped products
  float weight = 0;
};

// Counters are far enough apart that atomics on different experts do not queue behind each other.
constexpr int kExpertCountStride = 32;

struct Routing {
  Rows<RoutedPair> pairs;            // [row, num_chosen + 1]; the last is the shared expert
  int32_t* expert_counts = nullptr;  // all zero between uses
  int32_t* sources = nullptr;
  RowTile* tiles = nullptr;
  int32_t* num_tiles = nullptr;
};

constexpr int most_row_tiles(const Gpu& gpu, const FeedForwardShape& shape, int num_rows) {
  const int num_pairs = num_rows * shape.num_chosen;
  return num_pairs / most_tile_rows(gpu) + (num_pairs < shape.num_experts ? num_pairs : shape.num_experts);
}

// The shared expert takes the products' first `num_rows` rows. Rows that only pad a graph meet no other.
void sort_by_expert(const Gpu& gpu, const DeviceStep& step, int num_rows, const FeedForwardShape& shape,
                    Rows<float> scores, const Routing& routing);

void add_expert_results(const Gpu& gpu, const DeviceStep& step, int num_rows, int width, Rows<Bf16> results,
                        const Routing& routing, Rows<float> residual);

}  // namespace qwick::cuda
