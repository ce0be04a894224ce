// Hopper's tiled product. Blocks persist from tile to tile. One warpgroup fills a ring of stages: the copy
// engine brings the weights and dense rows, and the threads gather the experts' rows, which so need no sorted
// copy. Two other warpgroups multiply 64 of the rows each.
//
// One launch may also make both products of the experts, so that memory never idles between them. Blocks then
// claim tiles as they go, and a tile of the second product waits only for its own rows of the first.

#include <algorithm>

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/tiled_product.cuh"

namespace qwick::cuda {
namespace {

constexpr int kGroups = 2;  // that multiply
constexpr int kHalf = kWideBoxRows;
constexpr int kStages = 4;
constexpr int kRows = 64 * kGroups;
constexpr int kThreads = (kGroups + 1) * kWarpgroupSize;
// What each block fetches of the first experts before they are chosen.
constexpr int kGuessedPieces = 48;
constexpr int kPieceBytes = kWarpSize * kLineBytes;
using Tiles = Tiling<kRows, kHalf>;
using Writer = TileWriter<kHalf>;

struct Job {
  TiledProduct products[2];
  RowBoxes input_boxes;  // of a dense product
  int cluster = 1;       // two blocks with neighbouring rows fetch half of the weights each, for both
  int most_tiles = 0;
  int32_t* progress = nullptr;  // if there are two; see multiply_both
};

// What the multiplying warps learn of a tile. One with no strips ends the block.
struct Task {
  TilePlace place;
  int product;
  int row_tile;
  int num_strips;
};

struct Shared {
  char input[kStages][kRows * kStripBytes];
  char weights[kStages][2][kHalf * kStripBytes];
  char staging[4 * kGroups][Writer::kStagingBytes];
  float input_scales[kStages][kRows];
  float weight_scales[kStages][2];
  Task tasks[kStages];  // beside a tile's first strip
  int claimed[2];
  Barrier filled[kStages];
  Barrier emptied[kStages];
};

#ifdef QWICK_HOPPER

template <bool kIsFp8, bool kIsDense>
class Filler {
 public:
  __device__ Filler(const Job& job, Shared& shared) : job_(job), shared_(shared) {}

  __device__ void run() {
    start_early();
    wait_for_predecessor();
    const Tiles tiles = first_tiles();
    const int first_count = tiles.count;
    const bool has_two = !kIsDense && job_.progress != nullptr;
    const int count = first_count + (has_two ? tiles.row_tiles * Tiles::column_tiles(job_.products[1]) : 0);
    for (int index = blockIdx.x, turn = 0; index < count; turn ^= 1) {
      const int claimed = has_two && thread() == 0 ? atomicAdd(job_.progress, 1) : index;
      const int product = has_two && index >= first_count;
      fill(Tiles(job_.products[product], tiles.row_tiles), product, index - product * first_count);
      if (has_two) {
        if (thread() == 0) shared_.claimed[turn] = claimed;
        sync_some<1, kWarpgroupSize>();
        index = shared_.claimed[turn];
      }
      index += gridDim.x;
    }
    shared_.emptied[stage_.index].wait(stage_.parity ^ 1);
    if (thread() == 0) {
      shared_.tasks[stage_.index].num_strips = 0;
      shared_.filled[stage_.index].arrive();
    }
    shared_.filled[stage_.index].arrive_after_copies();
    // The other block of a pair must not find this one gone.
    for (int i = 1; i < kStages && job_.cluster > 1; ++i) {
      stage_.advance();
      shared_.emptied[stage_.index].wait(stage_.parity ^ 1);
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  __device__ static int thread() { return threadIdx.x % kWarpgroupSize; }

  __device__ Tiles first_tiles() const {
    const TiledProduct& product = job_.products[0];
    return kIsDense ? Tiles(product, round_up(Tiles::dense_tiles(product), job_.cluster)) : Tiles(product);
  }

  __device__ void start_early() {
    const TiledProduct& product = job_.products[0];
    if (kIsDense) {
      const Tiles tiles = first_tiles();
      num_early_ = min(kStages, product.any_weights().num_strips());
      for (int strip = 0; strip < num_early_ && thread() == 0; ++strip)
        request_weights(tiles, tiles[blockIdx.x], 0, strip, strip);
    } else if (job_.progress != nullptr) {
      // Memory idles while the experts are chosen, and with many rows most of them are.
      const Weights& weights = product.grouped[warp_index() % 2].weights;
      int touched = 0;
#pragma unroll 4
      for (int piece = warp_index() % 4 / 2; piece < kGuessedPieces / 2; piece += 2) {
        const size_t offset = static_cast<size_t>(piece * gridDim.x + blockIdx.x) * kPieceBytes;
        if (offset + kPieceBytes <= static_cast<size_t>(weights.rows) * weights.row_bytes)
          touched += touch_line(weights.values + offset + kLineBytes * lane_index());
      }
      wait_for_touches(touched);
    }
  }

  __device__ void request_weights(const Tiles& tiles, const Tile& tile, int product, int strip,
                                  int stage) const {
    if (strip == 0) shared_.tasks[stage] = {tile, product, tile.row_tile, tile.weights->weights.num_strips()};
    shared_.filled[stage].arrive_expecting(sizeof(shared_.weights[stage]) +
                                           (kIsDense ? max(tile.num_rows, 0) * kStripBytes : 0));
    if (kIsDense && job_.cluster > 1) {
      const int half = blockIdx.x % 2;
      return copy_box_to_pair(shared_.weights[stage][half], tiles.segment(tile, half).wide_boxes,
                              strip * kStripBytes, tiles.weight_row(tile, half), shared_.filled[stage]);
    }
    const uint64_t policy = cache_policy(job_.progress != nullptr);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      copy_box(shared_.weights[stage][half], tiles.segment(tile, half).wide_boxes, strip * kStripBytes,
               tiles.weight_row(tile, half), shared_.filled[stage], policy);
    }
  }

  // Until every warp that has some of these rows in the first product has written them.
  __device__ void wait_for_rows(const Tile& tile) const {
    const int wanted = ceil_div(tile.num_rows, 16) * Tiles::column_tiles(job_.products[0]);
    int written = 0;
    do {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(written)
                   : "l"(job_.progress + 1 + tile.row_tile)
                   : "memory");
    } while (written < wanted);
  }

  __device__ void fill(const Tiles& tiles, int product, int index) {
    constexpr int kRowsAPass = kWarpgroupSize / 8;
    constexpr int kPasses = kRows / kRowsAPass;
    static_assert(kRows == kWarpgroupSize);
    const Tile tile = tiles[index];
    const Operand& in = tiles.product.in;
    uint32_t pieces[kPasses];  // where this thread's part of each row starts, in 16-byte pieces
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = tiles.input_row(tile, min(pass * kRowsAPass + thread() / 8, tile.num_rows - 1));
      pieces[pass] = row * (in.bytes.stride / 16) + thread() % 8;
    }
    const float* input_scales = in.scales[tiles.input_row(tile, min(thread(), tile.num_rows - 1))];
    const float* weight_scales = tiles.weight_scales(tile, thread() % 2);
    const int num_strips = tiles.product.any_weights().num_strips();
    for (int strip = 0; strip < num_strips; ++strip, stage_.advance()) {
      shared_.emptied[stage_.index].wait(stage_.parity ^ 1);
      if (thread() == 0 && strip >= num_early_) request_weights(tiles, tile, product, strip, stage_.index);
      if (product == 1 && strip == 0) wait_for_rows(tile);
      const auto* source = reinterpret_cast<const uint4*>(in.bytes.values + strip * kStripBytes);
      if (kIsDense && thread() == kWarpSize && tile.num_rows > 0) {
        copy_box(shared_.input[stage_.index], job_.input_boxes.of(tile.num_rows), strip * kStripBytes,
                 tile.first_row, shared_.filled[stage_.index]);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses && !kIsDense; ++pass) {
        const int row = pass * kRowsAPass + thread() / 8;
        if (row < tile.num_rows) {
          copy_async_16(shared_.input[stage_.index] + swizzled<kStripBytes>(row, thread() % 8),
                        source + pieces[pass]);
        }
      }
      if constexpr (kIsFp8) {
        if (thread() < tile.num_rows)
          copy_async_4(&shared_.input_scales[stage_.index][thread()], input_scales + strip);
        if (thread() >= kWarpgroupSize - 2)
          copy_async_4(&shared_.weight_scales[stage_.index][thread() % 2], weight_scales + strip);
      }
      shared_.filled[stage_.index].arrive_after_copies();
    }
    num_early_ = 0;
  }

  const Job& job_;
  Shared& shared_;
  StageCursor stage_{kStages};
  int num_early_ = 0;  // strips whose weights were requested before the wait
};

template <WeightFormat kFormat>
__device__ void multiply_tiles(const Job& job, Shared& shared) {
  const int warp = warp_index();
  const int first_group_row = warp / 4 * 64;
  wait_for_predecessor();
  StageCursor stage{kStages};
  const auto release = [&](int index) { arrive_in_cluster(shared.emptied[index], job.cluster); };
  const auto wait_for_stage = [&](StageCursor wanted) {
    shared.filled[wanted.index].wait(wanted.parity);
    if (job.products[0].tiles != nullptr) fence_async_proxy();  // threads copied the rows
  };
  const uint64_t first_input = describe_uniform_tile(shared.input[0] + first_group_row * kStripBytes);
  const uint64_t first_weights = describe_uniform_tile(shared.weights);
  // The products over the current strip of one half.
  const auto start_half = [&](Writer::Sums& sums, int half, bool accumulates) {
    const uint64_t input = first_input + stage.index * (sizeof(shared.input[0]) / 16);
    const uint64_t weights = first_weights + (2 * stage.index + half) * (sizeof(shared.weights[0][0]) / 16);
#pragma unroll
    for (int k = 0; k < kStripBytes / 32; ++k) {
      warpgroup_mma<kFormat>(sums, input + 2 * k, weights + 2 * k, accumulates || k > 0);
    }
  };

  // With no bound the compiler would take this for a loop that polls, and give up its uniform registers.
  for (int turn = 0; turn < job.most_tiles; ++turn) {
    shared.filled[stage.index].wait(stage.parity);
    const Task& task = shared.tasks[stage.index];
    const int num_strips = uniform(task.num_strips);
    if (num_strips == 0) return;
    const TilePlace place{uniform(task.place.first_row), uniform(task.place.num_rows),
                          uniform(task.place.first_column)};
    const int product = uniform(task.product);
    const int row_tile = uniform(task.row_tile);
    if (place.num_rows <= first_group_row) {
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        shared.filled[stage.index].wait(stage.parity);
        release(stage.index);
      }
      continue;
    }
    Writer::Sums sums[2] = {};
    if constexpr (kFormat == WeightFormat::kFp8Block) {
      // Each strip has its own scales, and the tensor cores' FP8 sums are too short to carry further anyway.
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        wait_for_stage(stage);
        float4 factors;  // of two rows, and of the two halves
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Writer::Sums part;
          pin(part);
          begin_products();
          start_half(part, half, false);
          commit_products();
          // These loads happen while the tensor cores work.
          if (half == 0) {
            const float* rows = shared.input_scales[stage.index] + 16 * warp + lane_index() / 4;
            factors = {rows[0], rows[8], shared.weight_scales[stage.index][0],
                       shared.weight_scales[stage.index][1]};
          }
          const float weight_scale = half == 0 ? factors.z : factors.w;
          const float scales[2] = {factors.x * weight_scale, factors.y * weight_scale};
          wait_for_products<0>();
          pin(part);
          if (half == 1) release(stage.index);
#pragma unroll
          for (int i = 0; i < kHalf / 2; ++i)
            sums[half][i / 4][i % 4] += scales[i % 4 / 2] * part[i / 4][i % 4];
          pin(sums[half]);
        }
      }
    } else {
      int previous = 0;
      pin(sums[0]);
      pin(sums[1]);
      for (int strip = 0; strip < num_strips; ++strip, stage.advance()) {
        wait_for_stage(stage);
        begin_products();
        start_half(sums[0], 0, true);
        start_half(sums[1], 1, true);
        commit_products();
        wait_for_products<1>();
        if (strip > 0) release(previous);
        previous = stage.index;
      }
      wait_for_products<0>();
      pin(sums[0]);
      pin(sums[1]);
      release(previous);
    }
    Writer(job.products[product], place, 16 * warp, shared.staging[warp]).write(sums);
    __syncwarp();
    const bool reports =
        job.progress != nullptr && product == 0 && 16 * warp < place.num_rows && lane_index() == 0;
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p red.release.gpu.global.add.s32 [%0], 1;\n}" ::"l"(
            job.progress + 1 + row_tile),
        "r"(static_cast<int>(reports))
        : "memory");
  }
}

#endif

template <WeightFormat kFormat>
__global__ void __launch_bounds__(kThreads, 1) product_kernel(const __grid_constant__ Job job) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  release_successor();
  if (threadIdx.x < kStages) {
    shared.filled[threadIdx.x].init(kWarpgroupSize + 1);
    shared.emptied[threadIdx.x].init(4 * kGroups * job.cluster);
    fence_async_proxy();
  }
  job.cluster > 1 ? sync_cluster() : __syncthreads();
  if (warp_index() >= 4 * kGroups) {
    shrink_registers<56>();
    constexpr bool kIsFp8 = kFormat == WeightFormat::kFp8Block;
    job.products[0].tiles == nullptr ? Filler<kIsFp8, true>(job, shared).run()
                                     : Filler<kIsFp8, false>(job, shared).run();
  } else {
    grow_registers<224>();
    multiply_tiles<kFormat>(job, shared);
  }
#endif
}

void run(const Gpu& gpu, Job job) {
  const TiledProduct& first = job.products[0];
  int num_tiles = Tiles::most_tiles(first);
  job.most_tiles = 1 + num_tiles + (job.progress != nullptr ? Tiles::most_tiles(job.products[1]) : 0);
  if (first.tiles == nullptr) {
    job.input_boxes = {first.in.bytes, first.num_dense_rows, kRows};
    const int row_tiles = Tiles::dense_tiles(first);
    const int paired_tiles = round_up(row_tiles, 2) * Tiles::column_tiles(first);
    if (ceil_div(paired_tiles, gpu.num_sms) == ceil_div(num_tiles, gpu.num_sms)) {
      job.cluster = 2;
      num_tiles = paired_tiles;
    }
  }
  const Launch shape{.grid = dim3(std::min(num_tiles, gpu.num_sms / job.cluster * job.cluster)),
                     .threads = kThreads,
                     .shared_bytes = sizeof(Shared),
                     .cluster = job.cluster};
  switch (job.products[0].any_weights().format) {
    case WeightFormat::kFp8Block: return launch<product_kernel<WeightFormat::kFp8Block>>(gpu, shape, job);
    case WeightFormat::kF16: return launch<product_kernel<WeightFormat::kF16>>(gpu, shape, job);
    default: return launch<product_kernel<WeightFormat::kBf16>>(gpu, shape, job);
  }
}

}  // namespace

void multiply_on_hopper(const Gpu& gpu, const TiledProduct& product) {
  suits_split(gpu, product) ? multiply_split(gpu, {&product, 1}) : run(gpu, {{product}});
}

void multiply_both(const Gpu& gpu, const TiledProduct& first, const TiledProduct& second, int32_t* progress) {
  run(gpu, {.products = {first, second}, .progress = progress});
}

}  // namespace qwick::cuda
