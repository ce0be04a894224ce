// The exact result comes from the recurrence, a token at a time. No short formula says how roundings add up
// in a chunked scan when keys are alike, so one is run beside it with BF16 operands, and its error is
// measured.

#include <algorithm>
#include <cmath>

#include "tests/backend/reference.h"

namespace qwick::checks {
namespace {

constexpr int kSize = kDeltaHeadSize;
constexpr int kChunkRows = 64;

// Some consecutive tokens, as one value head sees them.
struct HeadInputs {
  Table queries;
  Table keys;
  Table values;
  std::vector<float> betas;
  std::vector<float> log_decays;
};

Table block_of(const Table& table, int first_row, int num_rows, int first_column) {
  Table block(num_rows, kSize);
  for (int row = 0; row < num_rows; ++row)
    std::copy_n(table[first_row + row] + first_column, kSize, block[row]);
  return block;
}

Table with_length(Table rows, float length) {
  for (int row = 0; row < rows.rows; ++row) {
    const float scale = length / std::sqrt(dot(rows[row], rows[row], kSize) + 1e-6F);
    for (float& value : std::span(rows[row], kSize)) value *= scale;
  }
  return rows;
}

// left * right^T, with both rounded to BF16.
Table tensor_product(Table left, Table right) {
  left = rounded(std::move(left));
  right = rounded(std::move(right));
  Table out(left.rows, right.rows);
  for (int i = 0; i < left.rows; ++i) {
    for (int j = 0; j < right.rows; ++j) out[i][j] = dot(left[i], right[j], left.columns);
  }
  return out;
}

// [kSize, tokens]: the rows, each times its scale, as columns.
Table scaled_columns(const Table& rows, const std::function<float(int)>& scale_of) {
  Table columns(rows.columns, rows.rows);
  for (int row = 0; row < rows.rows; ++row) {
    const float scale = scale_of(row);
    for (int i = 0; i < rows.columns; ++i) columns[i][row] = scale * rows[row][i];
  }
  return columns;
}

// The variance is that of rounding the query, the key and the state in the last product alone.
Estimate run_recurrence(const HeadInputs& in, Table& state) {
  Estimate out(in.keys.rows, kSize);
  for (int token = 0; token < in.keys.rows; ++token) {
    const float* query = in.queries[token];
    const float* key = in.keys[token];
    const float decay = std::exp(in.log_decays[token]);
    for (int j = 0; j < kSize; ++j) {
      float* memory = state[j];
      const float correction = in.betas[token] * (in.values[token][j] - decay * dot(memory, key, kSize));
      float sum = 0;
      float squares = 0;
#pragma omp simd reduction(+ : sum, squares)
      for (int i = 0; i < kSize; ++i) {
        memory[i] = decay * memory[i] + correction * key[i];
        sum += memory[i] * query[i];
        squares += square(memory[i] * query[i]);
      }
      out.exact[token][j] = sum;
      out.variance[token][j] = 5 * kBf16Rounding * squares;
    }
  }
  return out;
}

Table run_rounded_chunk(const HeadInputs& in, Table& state) {
  const int count = in.keys.rows;
  std::vector<double> sums(count);  // of the log decays so far
  for (int i = 0; i < count; ++i) sums[i] = (i > 0 ? sums[i - 1] : 0) + in.log_decays[i];
  // The floor keeps products away from subnormal numbers, which are slow.
  const auto decay = [&](int from, int to) {
    return static_cast<float>(std::exp(std::max(sums[to] - (from < 0 ? 0 : sums[from]), -30.)));
  };

  // The inverse of I + strictly_lower(beta * K K^T . D), by forward substitution.
  const Table overlaps = tensor_product(in.keys, in.keys);
  Table inverse(count, count);
  for (int i = 0; i < count; ++i) {
    inverse[i][i] = 1;
    for (int j = 0; j < i; ++j) {
      const float factor = in.betas[i] * overlaps[i][j] * decay(j, i);
      for (int k = 0; k <= j; ++k) inverse[i][k] -= factor * inverse[j][k];
    }
  }

  const Table solved_keys =
      tensor_product(inverse, scaled_columns(in.keys, [&](int i) { return in.betas[i] * decay(-1, i); }));
  const Table predictions = tensor_product(state, solved_keys);
  Table corrections =
      rounded(tensor_product(scaled_columns(in.values, [&](int i) { return in.betas[i]; }), inverse));
  for (size_t i = 0; i < corrections.values.size(); ++i) corrections.values[i] -= predictions.values[i];

  Table scores = tensor_product(in.queries, in.keys);
  for (int i = 0; i < count; ++i) {
    for (int j = 0; j < count; ++j) scores[i][j] *= j <= i ? decay(j, i) : 0;
  }
  Table out = tensor_product(scores, corrections);
  const Table carried = tensor_product(in.queries, state);
  for (int i = 0; i < count; ++i) {
    const float kept = decay(-1, i);
    for (int j = 0; j < kSize; ++j) out[i][j] += kept * carried[i][j];
  }

  const Table update =
      tensor_product(corrections, scaled_columns(in.keys, [&](int i) { return decay(i, count - 1); }));
  const float kept = decay(-1, count - 1);
  for (size_t i = 0; i < state.values.size(); ++i)
    state.values[i] = kept * state.values[i] + update.values[i];
  return out;
}

// Another scan rounds in other places, so a row gets twice its own measured variance and twice the chunk's.
void allow_measured_error(Estimate& chunk, const Table& measured) {
  std::vector<float> variances(measured.rows);
  float mean_variance = 0;
  for (int row = 0; row < measured.rows; ++row) {
    for (int i = 0; i < kSize; ++i) variances[row] += square(measured[row][i] - chunk.exact[row][i]) / kSize;
    mean_variance += variances[row] / measured.rows;
  }
  for (int row = 0; row < measured.rows; ++row) {
    for (int i = 0; i < kSize; ++i) chunk.variance[row][i] += 2 * (variances[row] + mean_variance);
  }
}

}  // namespace

DeltaReference::DeltaReference(const ModelConfig& config, const DeltaTensors& weights)
    : config_(config),
      weights_(weights),
      earlier_inputs_(kConvTaps - 1, config.delta.input_width()),
      states_(config.delta.num_value_heads, Table(kSize, kSize)),
      rounded_states_(states_) {}

Table DeltaReference::convolve(const Table& projected) {
  Table inputs = earlier_inputs_;
  inputs.append(projected);
  earlier_inputs_ = inputs.slice(projected.rows, kConvTaps - 1);
  Table out(projected.rows, config_.delta.conv_width());
  loop_for_rows(out.rows)(out.rows, [&](int row) {
    for (int channel = 0; channel < out.columns; ++channel) {
      float sum = 0;
      for (int tap = 0; tap < kConvTaps; ++tap) {
        sum += weights_.conv[channel * kConvTaps + tap] * inputs[row + tap][channel];
      }
      out[row][channel] = silu(sum);
    }
  });
  return out;
}

Estimate DeltaReference::step(const Table& projected) {
  const DeltaShape& shape = config_.delta;
  const Table convolved = convolve(projected);
  Estimate out(projected.rows, shape.output_width());

  const auto inputs_of = [&](int head, int first, int count) {
    const int key_column = shape.key_head_of(head) * kSize;
    HeadInputs in{with_length(block_of(convolved, first, count, key_column), 1 / std::sqrt(float{kSize})),
                  with_length(block_of(convolved, first, count, shape.key_offset() + key_column), 1),
                  block_of(convolved, first, count, shape.value_offset() + head * kSize)};
    for (int row = first; row < first + count; ++row) {
      const double step_size = projected[row][shape.a_offset() + head] + weights_.dt_bias[head];
      in.betas.push_back(sigmoid(projected[row][shape.b_offset() + head]));
      in.log_decays.push_back(weights_.decay_rate[head] * std::log1p(std::exp(step_size)));
    }
    return in;
  };

  const auto gate_and_norm = [&](const float* mixed, const float* variances, int head, int row) {
    const float mean_square = dot(mixed, mixed, kSize) / kSize + config_.norm_epsilon;
    float norm_variance = 0;  // relative
    for (int i = 0; i < kSize; ++i) norm_variance += variances[i] / kSize / mean_square;
    for (int i = 0, column = head * kSize; i < kSize; ++i, ++column) {
      const float gate = silu(projected[row][shape.z_offset() + column]);
      const float scale = weights_.norm[i] * gate / std::sqrt(mean_square);
      out.exact[row][column] = scale * mixed[i];
      out.variance[row][column] = square(scale) * (variances[i] + norm_variance * square(mixed[i]));
    }
  };

  loop_for_rows(projected.rows)(shape.num_value_heads, [&](int head) {
    for (int first = 0; first < projected.rows; first += kChunkRows) {
      const int count = std::min(kChunkRows, projected.rows - first);
      const HeadInputs in = inputs_of(head, first, count);
      Estimate chunk = run_recurrence(in, states_[head]);
      allow_measured_error(chunk, run_rounded_chunk(in, rounded_states_[head]));
      for (int i = 0; i < count; ++i) gate_and_norm(chunk.exact[i], chunk.variance[i], head, first + i);
    }
  });
  // Once before the norm, and once after the gate.
  return out.allow(2 * kBf16Rounding);
}

}  // namespace qwick::checks
