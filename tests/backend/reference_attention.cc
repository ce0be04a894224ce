#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

// Checking every row would cost the square of the context.
bool is_checked(int row, int num_rows, int position) {
  constexpr int kEdgeRows = 3;
  return position < 400 || row < kEdgeRows || row >= num_rows - kEdgeRows ||
         random_bits(0, position) % position < 32;
}

// Keeps the values within what an FP8 cache with this scale can hold.
void saturate(std::span<float> values, float scale) {
  for (float& value : values) value = std::clamp(value, -kFp8Max * scale, kFp8Max * scale);
}

// Below 2^-6, FP8 numbers are evenly spaced, and round as that one does.
float fp8_variance(float value, float scale) {
  return kFp8Rounding * std::max(square(value), square(0x1p-6F * scale));
}

}  // namespace

AttentionReference::AttentionReference(const ModelConfig& config, const AttentionTensors& weights,
                                       KvFormat format, int first_key, bool has_pictures)
    : config_(config),
      weights_(weights),
      is_fp8_(format == KvFormat::kFp8),
      first_key_(first_key),
      has_pictures_(has_pictures) {}

void AttentionReference::prepare_head(float* head, std::span<const float> gain, int position) const {
  if (!gain.empty()) rms_norm(head, gain, config_.norm_epsilon);
  const int num_pairs = config_.attention.rotary_size / 2;
  for (int i = 0; i < num_pairs; ++i) {
    const int shift = has_pictures_ ? shift_at(position).axes[i % 3] : 0;
    // The angle is an FP32 product, as in transformers.
    const float angle = static_cast<float>(position + shift) * config_.rope_frequencies[i];
    const float first = head[i];
    const float second = head[i + num_pairs];
    head[i] = config_.rope_scale * (first * std::cos(angle) - second * std::sin(angle));
    head[i + num_pairs] = config_.rope_scale * (second * std::cos(angle) + first * std::sin(angle));
  }
}

void AttentionReference::attend(const float* projected, int position, int head, float* exact,
                                float* variance) const {
  const AttentionShape& shape = config_.attention;
  const int size = shape.head_size;
  const int offset = head / (shape.num_heads / shape.num_kv_heads) * size;
  const float* source = projected + head * shape.query_stride();
  std::vector<float> query(source, source + size);
  prepare_head(query.data(), weights_.query_norm, position);
  for (float& value : query) value /= std::sqrt(static_cast<float>(size));

  // A weight's relative error is its score's absolute one: the query may be rounded twice and the key once.
  // Then the weight itself is rounded.
  std::vector<float> weights(position + 1, -std::numeric_limits<float>::infinity());
  std::vector<float> relative_variances(position + 1);
  for (int past = first_key_; past <= position; ++past) {
    const float* key = keys_[past] + offset;
    float score = 0;
    float squares = 0;
#pragma omp simd reduction(+ : score, squares)
    for (int i = 0; i < size; ++i) {
      score += query[i] * key[i];
      squares += square(query[i] * key[i]);
    }
    weights[past] = score;
    relative_variances[past] = (3 * squares + 1) * kBf16Rounding;
    if (!is_fp8_) continue;
    for (int i = 0; i < size; ++i) {
      relative_variances[past] += square(query[i]) * fp8_variance(key[i], weights_.key_scale.value_or(1));
    }
  }
  const float largest = std::ranges::max(weights);
  double total = 0;
  for (float& weight : weights) total += weight = std::exp(weight - largest);

  float total_variance = 0;
  for (int past = first_key_; past <= position; ++past) {
    const float* value = values_[past] + offset;
    const auto weight = static_cast<float>(weights[past] / total);
    // The floor keeps the sums away from subnormal numbers, which are slow.
    const float weight_variance = square(std::max(weight, 1e-9F)) * relative_variances[past];
    total_variance += weight_variance;
#pragma omp simd
    for (int i = 0; i < size; ++i) {
      exact[i] += weight * value[i];
      variance[i] += weight_variance * square(value[i]);
    }
    if (!is_fp8_) continue;
    for (int i = 0; i < size; ++i) {
      variance[i] +=
          square(std::max(weight, 1e-9F)) * fp8_variance(value[i], weights_.value_scale.value_or(1));
    }
  }
  for (int i = 0; i < size; ++i) {
    // The weights' sum errs too, and the result may be rounded before the gate.
    variance[i] += (total_variance + kBf16Rounding) * square(exact[i]);
    const float gate = shape.has_gate ? sigmoid(source[size + i]) : 1;
    exact[i] *= gate;
    variance[i] *= square(gate);
  }
}

Estimate AttentionReference::step(const Table& projected) {
  const AttentionShape& shape = config_.attention;
  const int first_position = keys_.rows;
  const int width = shape.num_kv_heads * shape.head_size;
  for (int row = 0; row < projected.rows; ++row) {
    const float* key = projected[row] + shape.key_offset();
    keys_.append({width, {key, key + width}});
    values_.append({width, {key + width, key + 2 * width}});
    for (int offset = 0; offset < width; offset += shape.head_size) {
      prepare_head(keys_[first_position + row] + offset, weights_.key_norm, first_position + row);
    }
    if (!is_fp8_) continue;
    saturate({keys_[first_position + row], static_cast<size_t>(width)}, weights_.key_scale.value_or(1));
    saturate({values_[first_position + row], static_cast<size_t>(width)}, weights_.value_scale.value_or(1));
  }

  Estimate out(projected.rows, shape.output_width());
  loop_for_rows(out.exact.rows)(projected.rows * shape.num_heads, [&](int index) {
    const int row = index % projected.rows;
    const int head = index / projected.rows;
    float* variance = out.variance[row] + head * shape.head_size;
    if (first_position + row >= first_key_ && is_checked(row, projected.rows, first_position + row)) {
      attend(projected[row], first_position + row, head, out.exact[row] + head * shape.head_size, variance);
    } else {
      std::fill_n(variance, shape.head_size, std::numeric_limits<float>::infinity());
    }
  });
  return out.allow(kBf16Rounding);
}

}  // namespace qwick::checks
