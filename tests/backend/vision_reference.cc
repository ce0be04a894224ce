#include "tests/backend/vision_reference.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

std::vector<PatchPlace> list_places(const PatchGrid& grid) {
  std::vector<PatchPlace> places;
  for (int group = 0; group < grid.num_groups; ++group) {
    for (int y = 0; y < grid.rows; y += 2) {
      for (int x = 0; x < grid.columns; x += 2) {
        places.insert(places.end(),
                      {{group, y, x}, {group, y, x + 1}, {group, y + 1, x}, {group, y + 1, x + 1}});
      }
    }
  }
  return places;
}

// The product may be rounded before or after its bias.
Estimate linear(Estimate in, const LinearTensors& weights) {
  Estimate out = product({std::move(in)}, {{weights.weights}}).allow(kBf16Rounding);
  return added(std::move(out), {weights.weights.rows, weights.bias}).allow(kBf16Rounding);
}

Estimate layer_norm(Table rows, const LayerNormTensors& norm) {
  for (int row = 0; row < rows.rows; ++row) {
    float* values = rows[row];
    const auto mean = static_cast<float>(std::accumulate(values, values + rows.columns, 0.0) / rows.columns);
    for (int i = 0; i < rows.columns; ++i) values[i] -= mean;
    rms_norm(values, norm.gain, 1e-6F);
    for (int i = 0; i < rows.columns; ++i) values[i] += norm.bias[i];
  }
  return Estimate(std::move(rows)).allow(kBf16Rounding);
}

double exact_gelu(double x) { return x / 2 * (1 + std::erf(x / std::numbers::sqrt2)); }

double tanh_gelu(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Estimate activated(Estimate rows, double (*gelu)(double)) {
  constexpr double kStep = 1e-4;
  parallel_for(rows.exact.rows, [&](int row) {
    for (int i = 0; i < rows.exact.columns; ++i) {
      float& value = rows.exact[row][i];
      const double result = gelu(value);
      rows.variance[row][i] *= square((gelu(value + kStep) - result) / kStep);
      value = static_cast<float>(result);
    }
  });
  return rows.allow(kBf16Rounding);
}

void rotate(const PatchPlace& place, int head_size, float* head, float* variance) {
  const int half = head_size / 2;
  const int quarter = head_size / 4;
  for (int i = 0; i < half; ++i) {
    const double angle =
        (i < quarter ? place.row : place.column) * std::pow(1e4, -1.0 * (i % quarter) / quarter);
    const auto cosine = static_cast<float>(std::cos(angle));
    const auto sine = static_cast<float>(std::sin(angle));
    std::tie(head[i], head[half + i]) =
        std::pair(head[i] * cosine - head[half + i] * sine, head[half + i] * cosine + head[i] * sine);
    std::tie(variance[i], variance[half + i]) =
        std::pair(variance[i] * square(cosine) + variance[half + i] * square(sine),
                  variance[half + i] * square(cosine) + variance[i] * square(sine));
  }
}

// One head of one query. `heads` has the rows [queries | keys | values] of all patches.
void attend_head(const Estimate& heads, int patch, int head, const VisionReference& tower, float* exact,
                 float* variance) {
  const int size = tower.shape.head_size;
  const int count = tower.grid.group_patches();
  const int first_key = patch / count * count;
  const int key_column = tower.shape.width + head * size;
  const int value_column = key_column + tower.shape.width;
  const float* query = heads.exact[patch] + head * size;
  const float* query_variance = heads.variance[patch] + head * size;

  // A weight's relative error is its score's absolute one.
  std::vector<float> weights(count);
  std::vector<float> score_variances(count);
  for (int index = 0; index < count; ++index) {
    const float* key = heads.exact[first_key + index] + key_column;
    const float* key_variance = heads.variance[first_key + index] + key_column;
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < size; ++i)
      sum += query[i] * query[i] * key_variance[i] + key[i] * key[i] * query_variance[i];
    weights[index] = dot(query, key, size) / std::sqrt(static_cast<float>(size));
    score_variances[index] = sum / static_cast<float>(size);
  }
  const float largest = std::ranges::max(weights);
  double total = 0;
  // The floor keeps the sums away from subnormal numbers, which are slow.
  for (float& weight : weights) total += weight = std::exp(std::max(weight - largest, -25.F));
  for (int index = 0; index < count; ++index) {
    const float* value = heads.exact[first_key + index] + value_column;
    const float weight = weights[index] /= static_cast<float>(total);
#pragma omp simd
    for (int i = 0; i < size; ++i) exact[i] += weight * value[i];
  }
  for (int index = 0; index < count; ++index) {
    const float* value = heads.exact[first_key + index] + value_column;
    const float* value_variance = heads.variance[first_key + index] + value_column;
#pragma omp simd
    for (int i = 0; i < size; ++i) {
      variance[i] += square(weights[index]) * (score_variances[index] * square(value[i] - exact[i]) +
                                               kBf16Rounding * square(value[i]) + value_variance[i]);
    }
  }
}

// Checking every row would cost the square of the patches.
bool is_checked(int patch, const PatchGrid& grid) {
  const int count = grid.group_patches();
  return count <= 600 || (patch + 2) % count < 4 || random_bits(0, patch) % count < 128;
}

}  // namespace

Estimate VisionReference::embed_patches(std::span<const GroupPixels> groups, const LinearTensors& projection,
                                        const Table& positions) const {
  const std::vector<PatchPlace> places = list_places(grid);
  const size_t width = size_t{16} * grid.columns;
  const size_t height = size_t{16} * grid.rows;
  Estimate patches(grid.num_patches(), kPatchValues);
  Table sampled(grid.num_patches(), shape.width);
  for (int patch = 0; patch < grid.num_patches(); ++patch) {
    const auto [group, row, column] = places[patch];
    const size_t num_frames = groups[group].size() / (3 * width * height);
    for (int i = 0; i < kPatchValues; ++i) {
      const int channel = i / 512;
      const size_t y = i / 256 % 2 % num_frames * height + 16 * row + i / 16 % 16;
      const float level = groups[group][(y * width + 16 * column + i % 16) * 3 + channel];
      patches.exact[patch][i] = level * shape.pixel_scales[channel] + shape.pixel_offsets[channel];
    }
    const int side = shape.table_side;
    const auto share = [&](int entry, int index, int count) {
      return std::max(1 - std::abs(entry - (side - 1.0) * index / (count - 1)), 0.0);
    };
    for (int entry = 0; entry < side * side; ++entry) {
      const double weight = share(entry / side, row, grid.rows) * share(entry % side, column, grid.columns);
      for (int i = 0; weight > 0 && i < shape.width; ++i) sampled[patch][i] += weight * positions[entry][i];
    }
  }
  return added(linear(patches.allow(kBf16Rounding), projection), sampled);
}

Estimate VisionReference::attend(const Table& residual, const VisionStageTensors& weights) const {
  const std::vector<PatchPlace> places = list_places(grid);
  Estimate heads = linear(layer_norm(residual, weights.norm), weights.input);
  parallel_for(grid.num_patches(), [&](int patch) {
    for (int column = 0; column < 2 * shape.width; column += shape.head_size) {
      rotate(places[patch], shape.head_size, heads.exact[patch] + column, heads.variance[patch] + column);
    }
  });
  heads.allow(kBf16Rounding);

  Estimate mixed(grid.num_patches(), shape.width);
  parallel_for(grid.num_patches() * shape.num_heads, [&](int index) {
    const int patch = index % grid.num_patches();
    const int head = index / grid.num_patches();
    float* exact = mixed.exact[patch] + head * shape.head_size;
    if (is_checked(patch, grid)) {
      attend_head(heads, patch, head, *this, exact, mixed.variance[patch] + head * shape.head_size);
    } else {
      *exact = NAN;
    }
  });
  return added(linear(mixed.allow(kBf16Rounding), weights.output), residual);
}

Estimate VisionReference::feed_forward(const Table& residual, const VisionStageTensors& weights) const {
  const Estimate hidden = activated(linear(layer_norm(residual, weights.norm), weights.input), tanh_gelu);
  return added(linear(hidden, weights.output), residual);
}

Estimate VisionReference::merge(const Table& residual, const VisionStageTensors& weights) const {
  Estimate tokens({shape.merged_width(), layer_norm(residual, weights.norm).exact.values});
  return linear(activated(linear(tokens.allow(kBf16Rounding), weights.input), exact_gelu), weights.output);
}

}  // namespace qwick::checks
