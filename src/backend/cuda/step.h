#pragma once

// The current step, on the card and as the host knows it.

#include <span>
#include <vector>

#include "backend/cuda/gpu.h"
#include "backend/cuda/matrix.h"
#include "backend/step_rules.h"

namespace qwick::cuda {

struct PlannedRow {
  TokenId token = 0;
  int32_t sequence = 0;
};

struct ResolvedRow {
  TokenId token = 0;
  int32_t sequence = 0;
  int32_t position = 0;
  int32_t page = 0;
};

// What pictures change about a row.
struct PictureRow {
  RopeShift shift;
  int32_t embedding = -1;  // its row of DeviceStep::embeddings, if it brings its own
};

// One block's share of attention, for each KV head. A sequence's queries are numbered by row, then by head
// within the KV head's group.
struct AttentionTile {
  int32_t sequence = 0;
  int32_t first_query = 0;
  int32_t first_key = 0;
  int32_t end_key = 0;
  int32_t first_partial = 0;  // where the sequence's first row goes, if its keys are split; else -1
};

// A row whose keys were split among tiles.
struct SplitRow {
  int32_t row = 0;
  int32_t first_partial = 0;
  int32_t partial_stride = 0;
  int32_t num_splits = 0;
};

struct StepCounts {
  int32_t rows = 0;
  int32_t sequences = 0;
  int32_t logit_rows = 0;
  int32_t short_tiles = 0;
  int32_t split_rows = 0;
  int32_t picture_rows = 0;  // as many as the rows, or none
};

constexpr int kChunkTokens = 64;

// Part of a long sequence, for the delta rule's chunked scan.
struct ScanChunk {
  int32_t sequence = 0;
  int32_t first_token = 0;  // within the sequence's rows
  int32_t num_tokens = 0;
  int32_t snapshot_slot = -1;  // that gets the state at its end, if any
};

// These arrays never move, so recorded graphs can name them. None changes during the step's operations.
struct DeviceStep {
  StepCounts* counts = nullptr;
  ResolvedSequence* sequences = nullptr;
  ResolvedRow* rows = nullptr;
  LogitRow* logit_rows = nullptr;
  AttentionTile* short_tiles = nullptr;
  AttentionTile* long_tiles = nullptr;
  SplitRow* split_rows = nullptr;
  ScanChunk* chunks = nullptr;
  int32_t* first_chunks = nullptr;  // of each long sequence
  StepSnapshot* snapshots = nullptr;
  SlotCursor* cursors = nullptr;
  Rows<int32_t> page_table;  // [slot, index]
  PictureRow* picture_rows = nullptr;
  Rows<Bf16> embeddings;

  constexpr PictureRow picture_row(int row) const {
    return row < counts->picture_rows ? picture_rows[row] : PictureRow{};
  }
};

// What launches are sized by. In a recorded graph these are upper bounds, and kernels read the true counts.
struct StepShape {
  StepCounts counts;
  int long_tiles = 0;
  int snapshots = 0;
  std::vector<int32_t> first_chunks;  // of each long sequence, and then the number of chunks

  bool has_long_sequences() const { return first_chunks.size() > 1; }
};

// A step's plan in pinned host memory, where the resolving kernel reads it.
struct PinnedPlan {
  struct Copy {
    const int32_t* from = nullptr;
    int32_t* to = nullptr;
    int num_words = 0;
  };
  static constexpr int kNumCopies = 7;

  StepCounts counts;
  int draft_depth = -1;
  int num_pages = 0;
  int num_snapshots = 0;
  const StepSequence* sequences = nullptr;
  const PlannedRow* rows = nullptr;
  const PageAssignment* pages = nullptr;
  const StepSnapshot* snapshots = nullptr;
  Copy copies[kNumCopies];  // lists that go to the card as they are
};

// Updates the page table, looks up each sequence's cursor and advances it.
void resolve_step(const Gpu& gpu, const PinnedPlan& plan, const DeviceStep& step);

// The cosine and sine of each row's angles: [row, rotary_size / 2].
struct Rotations {
  const float* frequencies = nullptr;
  float scale = 1;
  Rows<float2> turns;
};

// Looks up the rows' embeddings, and works out their rotations once for all layers.
void embed_rows(const Gpu& gpu, const DeviceStep& step, int num_rows, const Weights& table, float scale,
                const Rotations& rotations, Rows<float> residual);

}  // namespace qwick::cuda
