#include "backend/cpu/kernels/hidden_states.h"

#include <algorithm>

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

void embed_row(const StepState& step, int row, const PackedMatrix& table, float* out) {
  if (step.embedding(row).empty()) return table.decode_row(step.token(row), out);
  std::ranges::transform(step.embedding(row), out, [](uint16_t bits) { return bf16_to_float(bits); });
}

uint16_t* HiddenStates::entry(int slot, int position) const {
  return reinterpret_cast<uint16_t*>(cache.entry(slot)) + position % kConvRingTokens * residual.width;
}

// Calls take(column, bits) for a row's hidden state in BF16. A state that never passes through the cache is
// rounded too, so that it does not matter where a step ends.
template <typename Take>
void HiddenStates::round_row(int row, const Take& take) const {
  const float* values = residual.row(row);
  const float* gains = floats_of(&final_norm);
  const float factor = inverse_rms(values, residual.width, epsilon);
  for (int i = 0; i < residual.width; ++i) take(i, float_to_bf16(values[i] * factor * gains[i]));
}

void HiddenStates::keep_row(int row, int slot) const {
  uint16_t* out = entry(slot, step.position(row));
  round_row(row, [&](int column, uint16_t bits) { out[column] = bits; });
}

void HiddenStates::keep(ThreadPool& pool) const {
  const std::span sequences = step.sequences();
  pool.for_each(static_cast<int>(sequences.size()), [&](int index, int) {
    const ResolvedSequence& sequence = sequences[index];
    for (int i = sequence.is_short() ? 0 : sequence.num_rows - 1; i < sequence.num_rows; ++i) {
      keep_row(sequence.first_row + i, sequence.slot);
    }
  });
  for (const StepSnapshot& snapshot : step.snapshots()) {
    keep_row(sequences[snapshot.sequence].first_row + snapshot.num_rows - 1, snapshot.slot);
  }
}

void HiddenStates::pair(int row, const PackedMatrix& table, const PairingNorms& norms, float pair_epsilon,
                        float* out) const {
  const int width = residual.width;
  embed_row(step, row, table, out);
  scale(out, inverse_rms(out, width, pair_epsilon), floats_of(&norms.embedding), width, out);

  float* previous = out + width;
  if (row > step.sequence_of(row).first_row) {
    round_row(row - 1, [&](int column, uint16_t bits) { previous[column] = bf16_to_float(bits); });
  } else if (step.position(row) > 0) {
    std::ranges::transform(std::span(entry(step.slot(row), step.position(row) - 1), width), previous,
                           bf16_to_float);
  } else {
    std::fill_n(previous, width, 0);
  }
  scale(previous, inverse_rms(previous, width, pair_epsilon), floats_of(&norms.hidden), width, previous);
}

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
