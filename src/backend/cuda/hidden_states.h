#pragma once

// The hidden states that the MTP layer reads, and its input.

#include "backend/cuda/product_io.h"
#include "backend/cuda/step.h"

namespace qwick::cuda {

struct HiddenStates {
  Bf16* values = nullptr;  // [slot, kConvRingTokens, width]
  int width = 0;

  constexpr Bf16* at(int slot, int position) const {
    return values + static_cast<size_t>(slot * kConvRingTokens + position % kConvRingTokens) * width;
  }
};

struct Pairing {
  Weights table;
  NormedRows previous;  // with the final norm
  const float* embedding_gain = nullptr;
  const float* hidden_gain = nullptr;
  float epsilon = 0;  // of those two norms
  HiddenStates kept;
  Rows<Bf16> pairs;
  Rows<float> zeroed;
};

// As Backend describes them.
void pair_with_previous(const Gpu& gpu, const DeviceStep& step, const Pairing& pairing);
void keep_hidden(const Gpu& gpu, const DeviceStep& step, int num_snapshots, const NormedRows& in,
                 const HiddenStates& kept);

}  // namespace qwick::cuda
