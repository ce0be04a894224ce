#include "backend/cuda/few_rows_strip.cuh"

namespace qwick::cuda::few_rows {
namespace {

struct RowMajorStrips {
  static constexpr bool kIsPacked = false;

  __device__ RowMajorStrips(const Ring&, char*, int) {}

  __device__ static void request(const StripPlace& place, bool is_gated, int piece, unsigned lanes,
                                 const Slot& slot) {
    request_rows<1>(place, (&place.weights)[is_gated ? 1 : 0], place.row + (is_gated ? 0 : 8), piece, slot);
    slot.header->filled.arrive_after_copies();
    __syncwarp(lanes);
    if (piece == 0) slot.header->filled.arrive();
  }

  __device__ void multiply(Turns& turns, const Bf16* rows, const Bf16*, int) const {
    const int lane = kept_lane_index();
#pragma unroll 1
    while (turns.wait()) turns.hand_over(multiply_rows(turns.slot(), lane, rows));
  }
};

}  // namespace

int row_major_ring_bytes() { return Ring{kRowMajorSlotBytes}.bytes(2 * kMultipliers); }

void run_row_major(const Gpu& gpu, const Product& product) {
  run<RowMajorStrips>(gpu, product, {kRowMajorSlotBytes});
}

}  // namespace qwick::cuda::few_rows
