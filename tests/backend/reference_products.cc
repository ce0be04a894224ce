#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/backend/reference.h"
#include "tests/backend/test_matrix.h"

namespace qwick::checks {
namespace {

// Expert `index` of a matrix that holds them one below the other, as one part or as one part each.
StoredMatrix expert_of(const StoredMatrix& experts, int index, int num_experts) {
  if (experts.parts.size() > 1) return {{experts.parts[index]}};
  const int rows = experts.rows() / num_experts;
  return {{experts.parts[0].slice(index * rows, rows)}};
}

struct Choice {
  int row;
  float weight;
};

// For each expert, the rows that choose it.
std::vector<std::vector<Choice>> route(const Table& scores, const FeedForwardShape& shape) {
  std::vector<std::vector<Choice>> choices(shape.num_experts);
  std::vector<int> order(shape.num_experts);
  for (int row = 0; row < scores.rows; ++row) {
    const float* score = scores[row];
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int left, int right) { return score[left] > score[right]; });
    const std::span chosen(order.data(), shape.num_chosen);
    const auto mass = [&](int expert) { return std::exp(score[expert] - score[chosen[0]]); };
    float total = 0;
    for (const int expert : chosen) total += mass(expert);
    for (const int expert : chosen) choices[expert].push_back({row, mass(expert) / total});
  }
  return choices;
}

// A run's largest magnitude becomes 127 steps, and each value errs uniformly by up to half of one.
Estimate allow_int8(Estimate rows, bool has_power_steps) {
  constexpr size_t kRun = 32;
  for (size_t first = 0; first < rows.exact.values.size(); first += kRun) {
    float largest = 0;
    for (size_t i = first; i < first + kRun; ++i) largest = std::max(largest, std::abs(rows.exact.values[i]));
    // The back end's own largest is a little off, and may lie just past a power of two.
    const float step =
        has_power_steps ? std::exp2(std::ceil(std::log2(1.02F * largest / 127))) : largest / 127;
    for (size_t i = first; i < first + kRun; ++i) rows.variance.values[i] += square(step) / 12;
  }
  return rows;
}

}  // namespace

Operand normed(Operand residual, std::span<const float> gain, float epsilon) {
  for (int row = 0; row < residual.rows.exact.rows; ++row) rms_norm(residual.rows.exact[row], gain, epsilon);
  residual.rows.allow(kBf16Rounding);
  return residual;
}

Estimate PairingReference::step(const Table& residual) {
  const int size = config_.hidden_size;
  Estimate pairs(residual.rows, 2 * size);
  for (int row = 0; row < residual.rows; ++row) {
    float* pair = pairs.exact[row];
    const int position = length_++;
    std::copy_n(weights_.embedding[token_at(position)], size, pair);
    for (int i = 0; has_pictures_ && is_in_picture(position) && i < size; ++i)
      pair[i] = picture_embedding(position, i);
    rms_norm(pair, weights_.embedding_norm, config_.norm_epsilon);
    std::ranges::copy(previous_, pair + size);
    rms_norm(pair + size, weights_.hidden_norm, config_.norm_epsilon);
    std::copy_n(residual[row], size, previous_.begin());
    rms_norm(previous_.data(), weights_.final_norm, config_.norm_epsilon);
  }
  // In the cache, and as the result.
  return pairs.allow(2 * kBf16Rounding);
}

Estimate product(const Operand& in, const StoredMatrix& weights, Loop loop) {
  const int rows = in.rows.exact.rows;
  const int width = weights.columns();
  // One more rounding stands for FP32 sums in any order, and for a weight scaled or narrowed to BF16.
  const Estimate as_bf16 = Estimate(in.rows).allow(kBf16Rounding);
  const Estimate as_fp8 = Estimate(as_bf16).allow(kFp8Rounding);
  const auto has_large_blocks = [](const StoredRows& part) {
    return format_info(part.format).block_values == 256;
  };
  const Estimate as_int8 =
      allow_int8(as_bf16, in.may_have_power_steps && std::ranges::any_of(weights.parts, has_large_blocks));

  const std::vector<StoredRows> blocks = row_blocks(weights);
  std::vector<int> first_columns{0};
  for (const StoredRows& block : blocks) first_columns.push_back(first_columns.back() + block.rows);
  Estimate out(rows, weights.rows());
  loop(blocks.size(), [&](int index) {
    const Table block(width, blocks[index].decode());
    const WeightFormat format = blocks[index].format;
    for (int row = 0; row < rows; ++row) {
      const float* values = in.rows.exact[row];
      const bool may_be_fp8 = is_fp8(format) && row >= in.first_fp8_row;
      const float* variances = (is_integer(format) ? as_int8 : may_be_fp8 ? as_fp8 : as_bf16).variance[row];
      for (int column = 0; column < block.rows; ++column) {
        const float* weight = block[column];
        float sum = 0;
        float variance = 0;
#pragma omp simd reduction(+ : sum, variance)
        for (int i = 0; i < width; ++i) {
          sum += weight[i] * values[i];
          variance += weight[i] * weight[i] * variances[i];
        }
        out.exact[row][first_columns[index] + column] = sum;
        out.variance[row][first_columns[index] + column] = variance;
      }
    }
  });
  return out;
}

Estimate feed_forward(const Operand& in, const FeedForwardTensors& weights, Loop loop) {
  const Estimate gates = product(in, weights.gate, loop).allow(kBf16Rounding);
  Operand hidden{product(in, weights.up, loop).allow(kBf16Rounding), in.first_fp8_row,
                 in.may_have_power_steps};
  for (size_t i = 0; i < gates.exact.values.size(); ++i) {
    const float gate = gates.exact.values[i];
    const float slope = sigmoid(gate) * (1 + gate * sigmoid(-gate));
    float& up = hidden.rows.exact.values[i];
    float& variance = hidden.rows.variance.values[i];
    variance = square(silu(gate)) * variance + square(slope * up) * gates.variance.values[i];
    up *= silu(gate);
  }
  hidden.rows.allow(kBf16Rounding);
  return product(hidden, weights.down, loop).allow(kBf16Rounding);
}

Estimate mix_experts(const Operand& in, const Table& scores, const ExpertTensors& weights,
                     const FeedForwardShape& shape) {
  const std::vector<std::vector<Choice>> choices = route(scores, shape);
  std::vector<Estimate> outputs(shape.num_experts);
  parallel_for(shape.num_experts, [&](int expert) {
    if (choices[expert].empty() || !shape.holds(expert)) return;
    Operand gathered{.may_have_power_steps = in.may_have_power_steps};
    for (const Choice& choice : choices[expert]) {
      gathered.rows.append(in.rows.slice(choice.row, 1));
      if (choice.row < in.first_fp8_row) ++gathered.first_fp8_row;
    }
    const auto part = [&](const StoredMatrix& all) { return expert_of(all, expert, shape.num_experts); };
    const FeedForwardTensors& routed = weights.routed;
    outputs[expert] =
        feed_forward(gathered, {part(routed.gate), part(routed.up), part(routed.down)}, serial_for);
  });

  Estimate out(scores.rows, in.rows.exact.columns);
  const auto add = [&](const Estimate& output, int index, Choice choice) {
    for (int i = 0; i < out.exact.columns; ++i) {
      out.exact[choice.row][i] += choice.weight * output.exact[index][i];
      out.variance[choice.row][i] += square(choice.weight) * output.variance[index][i];
    }
  };
  for (int expert = 0; expert < shape.num_experts; ++expert) {
    for (int i = 0; i < outputs[expert].exact.rows; ++i) add(outputs[expert], i, choices[expert][i]);
  }
  if (!shape.adds_shared_expert()) return out;
  const Estimate shared = feed_forward(in, weights.shared);
  for (int row = 0; row < scores.rows; ++row)
    add(shared, row, {row, sigmoid(scores[row][shape.num_experts])});
  return out;
}

Estimate added(Estimate sum, const Table& addend) {
  for (int row = 0; row < sum.exact.rows; ++row) {
    for (int i = 0; i < addend.columns; ++i) sum.exact[row][i] += addend[row % addend.rows][i];
  }
  // The sum may be built up in place, by each expert or each slice of the inputs in turn.
  return sum.allow(32 * kFp32Rounding);
}

}  // namespace qwick::checks
