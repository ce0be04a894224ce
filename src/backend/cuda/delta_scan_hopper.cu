// The chunked scan on Hopper. A warpgroup carries half of a head's values. While the tensor cores make a
// product that the next chunk does not wait for, the threads work on one that it does.

#include "backend/cuda/delta_scan.cuh"
#include "backend/cuda/hopper.cuh"

namespace qwick::cuda {
namespace scan {
namespace {

constexpr int kWarps = 4;
constexpr int kWriters = 2;  // warps
constexpr int kThreads = (kWarps + 1 + kWriters) * kWarpSize;
constexpr int kBlocksAHead = kDeltaHeadSize / (16 * kWarps);
constexpr int kStages = 3;

struct alignas(1024) Stage {
  ChunkKeys keys;
  ChunkPanel solver;     // [from token, to token]
  ChunkPanel attention;  // [to token, from token]
  WarpValues values[kWarps];
  ChunkDecays decays;
};

struct Shared {
  Stage stages[kStages];
  ChunkPanel outputs[2];  // [token, value]
  Barrier filled[kStages];
  Barrier emptied[kStages];
  Barrier output_written[2];
  Barrier output_read[2];
};

#ifdef QWICK_HOPPER

__device__ void fetch_chunks(const Track& track, Shared& shared) {
  const int lane = lane_index();
  StageCursor cursor{kStages};
  for (int chunk = 0; chunk < track.num_chunks; ++chunk, cursor.advance()) {
    Stage& stage = shared.stages[cursor.index];
    Barrier& filled = shared.filled[cursor.index];
    const ChunkMixing& mixing = track.mixing(chunk);
    shared.emptied[cursor.index].wait(cursor.parity ^ 1);
    if (is_elected()) {
      filled.arrive_expecting(sizeof(stage.keys) + sizeof(stage.values) + sizeof(stage.decays));
      copy_bytes(&stage.keys, &track.keys(chunk), sizeof(stage.keys), filled);
      copy_bytes(stage.values, track.values(chunk).values[blockIdx.x % kBlocksAHead * kWarps],
                 sizeof(stage.values), filled);
      copy_bytes(&stage.decays, &mixing.decays, sizeof(stage.decays), filled);
    }
#pragma unroll
    for (int to = 0; to < kTokenBlocks; ++to) {
#pragma unroll
      for (int from = 0; from <= to; ++from) {
        copy_async_16(stage.solver + swizzled<kStripBytes>(16 * from + lane % 16, 2 * to + lane / 16),
                      &mixing.solver[ChunkMixing::block(to, from)][lane]);
        copy_async_16(stage.attention + swizzled<kStripBytes>(16 * to + lane % 16, 2 * from + lane / 16),
                      &mixing.attention[ChunkMixing::block(to, from)][lane]);
      }
    }
    filled.arrive_after_copies();
  }
  commit_copies();
  wait_for_copies<0>();
}

__device__ void write_outputs(const Track& track, Shared& shared) {
  constexpr int kRowsAPass = kWriters * kWarpSize / 8;
  const int thread = threadIdx.x - (kWarps + 1) * kWarpSize;
  const int column = track.head * kDeltaHeadSize + blockIdx.x % kBlocksAHead * 16 * kWarps + thread % 8 * 8;
  StageCursor set{2};
  for (int chunk = 0; chunk < track.num_chunks; ++chunk, set.advance()) {
    const ScanChunk planned = track.chunks[chunk];
    shared.output_written[set.index].wait(set.parity);
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += kRowsAPass) {
      const int token = first + thread / 8;
      const uint4 eight =
          load_as<uint4>(shared.outputs[set.index] + swizzled<kStripBytes>(token, thread % 8));
      if (token < planned.num_tokens)
        store_as(track.rule.out[track.sequence.first_row + planned.first_token + token] + column, eight);
    }
    shared.output_read[set.index].arrive_as_warp();
  }
}

// Calls use(output) while the state's last product runs.
template <typename Use>
__device__ void scan_chunk(const Stage& stage, int warp, State& state, Use use) {
  constexpr int kRowBlock = kStripBytes;  // a descriptor's distance from one block of 16 rows to the next
  const auto start_reading = [](ByToken& sums, const uint4(&operands)[kKeyBlocks], const ChunkPanel* panels) {
#pragma unroll
    for (int k = 0; k < kKeyBlocks; ++k)
      warpgroup_mma<false>(sums, 0, operands[k], describe_tile(panels[k / 4]) + k % 4 * 2, k > 0);
    commit_products();
  };
  // Loads would have to queue behind the products for shared memory.
  const TokenFactors from_start(stage.decays.from_start);
  uint4 errors[kTokenBlocks];
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) errors[k] = load_values(stage.values[warp], k);
  uint4 narrow_state[kKeyBlocks];
#pragma unroll
  for (int k = 0; k < kKeyBlocks; ++k) narrow_state[k] = as_operand(state, k);
  scale(state, stage.decays.from_start[kChunkTokens - 1]);
  pin(state);
  ByToken recalled;
  ByToken output;
  pin(narrow_state);
  pin(recalled);
  pin(output);
  begin_products();
  start_reading(recalled, narrow_state, stage.keys.keys);
  start_reading(output, narrow_state, stage.keys.queries);

  wait_for_products<1>();
  pin(recalled);
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) errors[k] = from_start.errors(errors[k], recalled, k);
  wait_for_products<0>();
  pin(output);

  const TokenFactors to_end(stage.decays.to_end);
  ByToken& corrected = recalled;
  pin(errors);
  pin(corrected);
  begin_products();
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k)
    warpgroup_mma<true>(corrected, 0, errors[k], describe_tile(stage.solver) + k * kRowBlock, k > 0);
  commit_products();
  from_start.scale(output);
  pin(output);
  wait_for_products<0>();
  pin(corrected);

  uint4 plain[kTokenBlocks];
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) plain[k] = as_operand(corrected, k);
  pin(plain);
  begin_products();
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k)
    warpgroup_mma<false>(output, 0, plain[k], describe_tile(stage.attention) + 2 * k);
  commit_products();

  uint4 decayed[kTokenBlocks];
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) decayed[k] = to_end.operand(corrected, k);
  pin(decayed);
  begin_products();
#pragma unroll
  for (int k = 0; k < kTokenBlocks; ++k) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel)
      warpgroup_mma<true>(state, 8 * panel, decayed[k],
                          describe_tile(stage.keys.keys[panel]) + k * kRowBlock);
  }
  commit_products();
  wait_for_products<1>();
  pin(output);
  use(output);
  wait_for_products<0>();
  pin(state);
}

__device__ void scan_chunks(const Track& track, Shared& shared) {
  const int warp = warp_index();
  const int lane = lane_index();
  const int first_value = 16 * (blockIdx.x % kBlocksAHead * kWarps + warp);
  const int num_chunks = __shfl_sync(kAllLanes, track.num_chunks, 0);
  State state = {};
  track.load_state(state, first_value);
  StageCursor cursor{kStages};
  StageCursor set{2};
  for (int chunk = 0; chunk < num_chunks; ++chunk, cursor.advance(), set.advance()) {
    const int snapshot_slot = track.chunks[chunk].snapshot_slot;
    shared.output_read[set.index].wait(set.parity ^ 1);
    shared.filled[cursor.index].wait(cursor.parity);
    fence_async_proxy();
    scan_chunk(shared.stages[cursor.index], warp, state, [&](const ByToken& output) {
#pragma unroll
      for (int block = 0; block < kTokenBlocks; ++block) {
        const int token = 16 * block + lane % 8 + lane / 16 * 8;
        store_matrices_transposed(
            shared.outputs[set.index] + swizzled<kStripBytes>(token, 2 * warp + lane / 8 % 2),
            as_operand(output, block));
      }
    });
    shared.output_written[set.index].arrive_as_warp();
    shared.emptied[cursor.index].arrive_as_warp();
    track.keep_state(state, first_value, chunk, snapshot_slot);
  }
}

#endif

__global__ void __launch_bounds__(kThreads, 1)
    scan_kernel(const __grid_constant__ DeltaRule rule, const __grid_constant__ ScanRound round) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(kWarpSize + 1);
    shared.emptied[threadIdx.x].init(kWarps);
  }
  if (threadIdx.x < 2) {
    shared.output_written[threadIdx.x].init(kWarps);
    shared.output_read[threadIdx.x].init(kWriters);
  }
  // Only the triangles' blocks are ever fetched.
  for (Stage& stage : shared.stages) {
    for (int at = 16 * threadIdx.x; at < sizeof(ChunkPanel); at += 16 * kThreads) {
      store_as(stage.solver + at, uint4{});
      store_as(stage.attention + at, uint4{});
    }
  }
  fence_async_proxy();
  const Track track(rule, round, blockIdx.x / kBlocksAHead);
  __syncthreads();
  wait_and_release();  // the next round's preparing relies on this wait
  const int warp = warp_index();
  if (warp < kWarps) {
    scan_chunks(track, shared);
  } else {
    warp == kWarps ? fetch_chunks(track, shared) : write_outputs(track, shared);
  }
#endif
}

}  // namespace
}  // namespace scan

void scan_chunks_on_hopper(const Gpu& gpu, const DeltaRule& rule, const ScanRound& round) {
  using namespace scan;
  const dim3 grid(rule.shape.num_value_heads * kBlocksAHead, round.sequences.count);
  launch<scan_kernel>(gpu, {grid, kThreads, sizeof(Shared)}, rule, round);
}

}  // namespace qwick::cuda
