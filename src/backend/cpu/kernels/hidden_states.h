#pragma once

// The embeddings and hidden states that the layers take in.

#include "backend/cpu/kernels/packed_matrix.h"
#include "backend/cpu/resources.h"
#include "backend/cpu/step_state.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// Writes the row's own embedding if it has one, and else its token's.
void embed_row(const StepState& step, int row, const PackedMatrix& table, float* out);

// A view, for one operation.
struct HiddenStates {
  const StepState& step;
  const FloatRows& residual;
  const Norm& final_norm;
  float epsilon;  // of the final norm
  const LazyCache<HiddenCache>& cache;

  void keep(ThreadPool& pool) const;
  // Writes a row's embedding and the hidden state before it, each with its norm, side by side.
  void pair(int row, const PackedMatrix& table, const PairingNorms& norms, float pair_epsilon,
            float* out) const;

 private:
  uint16_t* entry(int slot, int position) const;
  void keep_row(int row, int slot) const;
  template <typename Take>
  void round_row(int row, const Take& take) const;
};

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
