#pragma once

// The gated delta rule with its convolution and gated norm.

#include "backend/cuda/operand.h"
#include "backend/cuda/step.h"

namespace qwick::cuda {

// One token of one value head, as step_rules.h describes the ring.
struct alignas(16) RingEntry {
  float key[kDeltaHeadSize];
  float corrected_value[kDeltaHeadSize];
  float decay;
};

struct DeltaHead {
  float state[kDeltaHeadSize][kDeltaHeadSize];  // [value, key]
  RingEntry ring[kRingTokens];
};

constexpr size_t slot_head_bytes(const DeltaShape& shape) {
  return shape.num_value_heads * sizeof(DeltaHead);
}
constexpr size_t slot_conv_bytes(const DeltaShape& shape) {
  return sizeof(Bf16) * kConvRingTokens * shape.conv_width();
}

struct DeltaRule {
  DeltaShape shape;
  DeviceStep step;
  Rows<Bf16> projected;
  const float* conv = nullptr;
  const float* decay_rate = nullptr;
  const float* dt_bias = nullptr;
  const float* norm_gain = nullptr;
  float epsilon = 0;
  DeltaHead* heads = nullptr;   // [slot, value head]
  Bf16* conv_inputs = nullptr;  // [slot, kConvRingTokens, conv_width]
  Rows<Bf16> out;               // long sequences' rows, before their norm
  Operands result;

  constexpr DeltaHead& head(int slot, int value_head) const {
    return heads[slot * shape.num_value_heads + value_head];
  }
  constexpr Bf16* conv_input(int slot, int position) const {
    return conv_inputs +
           (static_cast<size_t>(slot) * kConvRingTokens + position % kConvRingTokens) * shape.conv_width();
  }
};

// The chunked scan's operands. Each is laid out as the scan wants it in shared memory.
using ChunkPanel = char[kChunkTokens * kStripBytes];  // a swizzled tile: 64 BF16 values of each token

struct ChunkKeys {
  ChunkPanel queries[2];
  ChunkPanel keys[2];
};

struct ChunkDecays {
  float from_start[kChunkTokens];
  float to_end[kChunkTokens];
};

struct ChunkMixing {
  // The 16 x 16 blocks of a lower-triangular matrix, row by row.
  static constexpr int kBlocks = 10;
  static constexpr int block(int row, int column) { return row * (row + 1) / 2 + column; }

  // The inverse of (I + strictly-lower(beta K K^T . D)), times beta; as [half of the rows, column, 8 rows].
  uint4 solver[kBlocks][32];
  uint4 attention[kBlocks][32];  // Q K^T . D, as [half of the columns, row, 8 columns]
  ChunkDecays decays;
};

struct ChunkValues {
  Bf16 values[kDeltaHeadSize / 16][kChunkTokens][16];
};

struct ScanScratch {
  int num_chunks = 0;
  ChunkKeys* keys = nullptr;      // [chunk, key head]
  ChunkMixing* mixing = nullptr;  // [chunk, value head]
  ChunkValues* values = nullptr;  // [chunk, value head]
};

// Runs the short sequences. For long ones it only folds what their rings hold into their states.
void run_recurrence(const Gpu& gpu, const DeltaRule& rule, int num_sequences);

// Consecutive chunks that fit the scratch.
struct ScanRound {
  Range sequences;  // among the long ones
  Range chunks;
  ScanScratch scratch;
  bool follows_scan = false;  // of the same sequence's earlier chunks, for which its preparing need not wait
};

// `first_chunks` is StepShape's. It prepares and scans them in rounds, and finish_long_rows comes next.
void run_long_sequences(const Gpu& gpu, const DeltaRule& rule, std::span<const int32_t> first_chunks,
                        const ScanScratch& scratch);
void prepare_chunks(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round);
void scan_chunks_on_hopper(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round);
void scan_chunks_on_any_card(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round);
void finish_long_rows(const Gpu& gpu, const DeltaRule& rule, int num_rows);

}  // namespace qwick::cuda
