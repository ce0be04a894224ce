#pragma once

// Products of an operand and a packed matrix, cut into blocks that threads share and caches hold.

#include "backend/cpu/kernels/packed_matrix.h"

HWY_BEFORE_NAMESPACE();
namespace qwick::cpu::HWY_NAMESPACE {

// A block's outputs are whole runs of the next product's operand.
constexpr int kFewestBlockPanels = kRunValues / kPanelWidth;

struct Block {
  int first_row = 0;  // of a band
  int num_rows = 0;
  int first_panel = 0;
  int num_panels = 0;
};

// Cuts a product so that every thread has several blocks.
class Blocking {
 public:
  Blocking(const Operand& in, int num_panels, int num_threads);

  int num_blocks() const { return num_down() * num_across(); }
  Block block(int index) const;

 private:
  int num_down() const { return ceil_div(num_rows_, block_rows_); }
  int num_across() const { return ceil_div(num_panels_, block_panels_); }

  int num_rows_;
  int num_panels_;
  bool keeps_rows_;  // from a block to the next, and not the weights
  int block_rows_ = kBandRows;
  int block_panels_;
};

// The most panels in a block that leaves each thread several, if `num_panels` are to be shared.
int panels_a_block(int num_panels, int num_threads);

// Where a product goes, and how: out = product * row_weight + (bias, or what out holds if `adds`).
struct Destination {
  float* values = nullptr;
  size_t stride = 0;
  bool adds = false;
  const float* bias = nullptr;
  const float* row_weights = nullptr;  // for each row of the operand; null for 1
  const int* rows = nullptr;           // where each row of the operand goes; null for the same row
};

// One of the matrices of equal height that lie below one another in `matrix`.
struct MatrixPart {
  const PackedMatrix& matrix;
  int first_panel = 0;
  // How many panels further on the block lies that this thread is likely to take next; 0 for the very next.
  int panels_to_next = 0;
};

void project_block(const Operand& in, const MatrixPart& weights, const Block& block, const Destination& out);
void project(const Operand& in, const PackedMatrix& weights, const Destination& out, ThreadPool& pool);

// out = SiLU(gate * in) . up * in
void project_gated_block(const Operand& in, const MatrixPart& gate, const MatrixPart& up, const Block& block,
                         const Operand& out);

}  // namespace qwick::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
