#include "backend/cuda/embedding.cuh"
#include "backend/cuda/step.h"

namespace qwick::cuda {
namespace {

// Block 0 resolves the step. Each other block copies one list, so that the trips to host memory overlap.
__global__ void __launch_bounds__(1024)
    resolve_kernel(const __grid_constant__ PinnedPlan plan, DeviceStep step) {
  if (blockIdx.x > 0) {
    const PinnedPlan::Copy& copy = plan.copies[blockIdx.x - 1];
    for (int i = threadIdx.x; i < copy.num_words; i += blockDim.x) copy.to[i] = copy.from[i];
    return;
  }
  const PlannedRow first_row = threadIdx.x < plan.counts.rows ? plan.rows[threadIdx.x] : PlannedRow{};
  if (threadIdx.x == 0) *step.counts = plan.counts;
  for (int i = blockDim.x - 1 - threadIdx.x; i < plan.num_pages; i += blockDim.x) {
    const PageAssignment assignment = plan.pages[i];
    step.page_table[assignment.slot][assignment.index] = assignment.page;
  }
  for (int i = threadIdx.x; i < plan.counts.sequences; i += blockDim.x) {
    const StepSequence sequence = plan.sequences[i];
    step.sequences[i] = advance(sequence, plan.draft_depth, step.cursors[sequence.slot]);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < plan.counts.rows; i += blockDim.x) {
    const PlannedRow row = i == threadIdx.x ? first_row : plan.rows[i];
    const ResolvedSequence sequence = step.sequences[row.sequence];
    const int position = sequence.position + i - sequence.first_row;
    SlotCursor& cursor = step.cursors[sequence.slot];
    const TokenId token = cursor.resolve(row.token);
    if (sequence.drafts_through(i) > 0) cursor.drafts[sequence.drafts_through(i) - 1] = token;
    step.rows[i] = {token, row.sequence, position, step.page_table[sequence.slot][position / kPageTokens]};
  }
  if (threadIdx.x < plan.num_snapshots) {
    const StepSnapshot snapshot = step.snapshots[threadIdx.x] = plan.snapshots[threadIdx.x];
    step.cursors[snapshot.slot] = snapshot_cursor(snapshot, step.sequences[snapshot.sequence]);
  }
}

__global__ void embed_kernel(DeviceStep step, Weights table, float scale, Rotations rotations,
                             Rows<float> residual) {
  release_successor();
  const int index = blockIdx.x;
  const ResolvedRow row = index < step.counts->rows ? step.rows[index] : ResolvedRow{};
  const PictureRow picture = step.picture_row(index);
  for (int column = 4 * threadIdx.x; column < table.columns(); column += 4 * blockDim.x) {
    const float4 four = picture.embedding < 0
                            ? load_four(table, row.token, column)
                            : unpack_bf16(load_as<uint2>(step.embeddings[picture.embedding] + column));
    store_as(residual[index] + column, four * scale);
  }
  for (int pair = threadIdx.x; pair < rotations.turns.stride; pair += blockDim.x) {
    const auto [time, down, across] = picture.shift.axes;
    const int position = row.position + (pair % 3 == 0 ? time : pair % 3 == 1 ? down : across);
    float2 turn;
    sincosf(static_cast<float>(position) * rotations.frequencies[pair], &turn.y, &turn.x);
    rotations.turns[index][pair] = {turn.x * rotations.scale, turn.y * rotations.scale};
  }
}

}  // namespace

void resolve_step(const Gpu& gpu, const PinnedPlan& plan, const DeviceStep& step) {
  launch<resolve_kernel>(gpu, {.grid = dim3(1 + PinnedPlan::kNumCopies), .threads = 1024, .overlaps = false},
                         plan, step);
}

void embed_rows(const Gpu& gpu, const DeviceStep& step, int num_rows, const Weights& table, float scale,
                const Rotations& rotations, Rows<float> residual) {
  // It does not overlap the resolving kernel, so later kernels may read the step before they wait.
  launch<embed_kernel>(gpu, {.grid = dim3(num_rows), .threads = 512, .overlaps = false}, step, table, scale,
                       rotations, residual);
}

}  // namespace qwick::cuda
