// Hopper's product for dense weights, where wide tiles would leave much of the card idle. A block has one
// square tile. If those are few too, a cluster of blocks shares out each tile's strips, and adds up their
// sums in a fixed order.

#include <algorithm>

#include "backend/cuda/destination.cuh"
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/tiled_product.h"

namespace qwick::cuda {
namespace {

constexpr int kMostStages = 16;
constexpr int kMostSplits = 8;
constexpr int kLeastSplitStrips = 4;

struct Part {
  RowBoxes input_boxes;
  CUtensorMap weight_boxes[2];  // of a tile's two halves: one box for both, or the gate's and the up's
  Weights weights[2];
  Rows<float> input_scales;
  int width;
  int tile_columns;
  int weight_bytes;  // of a stage
  int num_stages;
  Destination out;
};

// The grid is [split, column tile, row tile].
struct Plan {
  Part parts[2];
  int first_part_tiles;
  int num_rows;
  int input_bytes;  // of a stage
  bool is_gated;
};

template <int kGroups>
struct Shape {
  static constexpr int kSide = 64 * kGroups;
  static constexpr int kHalf = kSide / 2;
  static constexpr int kThreads = kGroups * kWarpgroupSize + kWarpSize;
  // Two small blocks leave room on an SM for one of the delta rule's.
  static constexpr int kRingBytes = kGroups * (96 << 10);

  // Then come the stages, each with its weights and its input rows. A product may read past the end of
  // either, which spoils only sums that are not wanted. In the end the sums replace the stages.
  struct alignas(1024) Context {
    Barrier filled[kMostStages];
    Barrier emptied[kMostStages];
  };
  using Sums = float[kSide][kSide + 8];
};

#ifdef QWICK_HOPPER

__device__ float4 load_from_block(int rank, const float* own) {
  float4 four;
  asm volatile(
      "{\n.reg .b32 at;\nmapa.shared::cluster.u32 at, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at];\n}"
      : "=f"(four.x), "=f"(four.y), "=f"(four.z), "=f"(four.w)
      : "r"(shared_address(own)), "r"(rank)
      : "memory");
  return four;
}

template <int kGroups>
class Block : Shape<kGroups> {
  using S = Shape<kGroups>;
  using Sums = float[S::kSide / 8][4];

 public:
  __device__ Block(const Plan& plan, char* memory)
      : plan_(plan),
        part_(plan.parts[blockIdx.y >= plan.first_part_tiles]),
        context_(*reinterpret_cast<typename S::Context*>(memory)),
        stages_(memory + sizeof(context_)),
        stage_bytes_(part_.weight_bytes + plan.input_bytes),
        first_row_(blockIdx.z * S::kSide),
        num_rows_(min(S::kSide, plan.num_rows - first_row_)),
        first_column_((blockIdx.y - (blockIdx.y >= plan.first_part_tiles ? plan.first_part_tiles : 0)) *
                      part_.tile_columns),
        first_strip_(part_.weights[0].num_strips() * blockIdx.x / gridDim.x),
        end_strip_(part_.weights[0].num_strips() * (blockIdx.x + 1) / gridDim.x) {
    if (threadIdx.x < kMostStages) {
      context_.filled[threadIdx.x].init(1);
      context_.emptied[threadIdx.x].init(4 * kGroups);
      fence_async_proxy();
    }
    __syncthreads();
  }

  // One thread.
  __device__ void fetch() const {
    const uint64_t policy = cache_policy(gridDim.z == 1);
    const auto request_weights = [&](int strip, int stage) {
      context_.filled[stage].arrive_expecting(part_.weight_bytes + num_rows_ * kStripBytes);
      copy_box(weights(stage), part_.weight_boxes[0], strip * kStripBytes, first_column_,
               context_.filled[stage], policy);
      if (!plan_.is_gated) return;
      copy_box(weights(stage) + S::kHalf * kStripBytes, part_.weight_boxes[1], strip * kStripBytes,
               first_column_, context_.filled[stage], policy);
    };
    const CUtensorMap& input_boxes = part_.input_boxes.of(num_rows_);
    const int end_early = min(first_strip_ + part_.num_stages, end_strip_);
    prefetch_map(input_boxes);
#pragma unroll 1
    for (int strip = first_strip_; strip < end_early; ++strip) request_weights(strip, strip - first_strip_);
    wait_for_predecessor();
    StageCursor stage{part_.num_stages};
#pragma unroll 1
    for (int strip = first_strip_; strip < end_strip_; ++strip, stage.advance()) {
      if (strip >= end_early) {
        context_.emptied[stage.index].wait(stage.parity ^ 1);
        request_weights(strip, stage.index);
      }
      copy_box(weights(stage.index) + part_.weight_bytes, input_boxes, strip * kStripBytes, first_row_,
               context_.filled[stage.index]);
    }
  }

  // Leaves the block's sums in shared memory.
  __device__ void multiply() const {
    Sums sums = {};
    if (is_fp8()) {
      add_scaled_strips(sums);
    } else if (part_.weights[0].format == WeightFormat::kF16) {
      add_strips<WeightFormat::kF16>(sums);
    } else {
      add_strips<WeightFormat::kBf16>(sums);
    }
    sync_some<1, kGroups * kWarpgroupSize>();
    const int row = threadIdx.x / kWarpSize * 16 + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < S::kSide / 4; ++i) {
      store_as(&shared_sums()[row + i % 2 * 8][i / 2 * 8 + lane_index() % 4 * 2],
               float2{sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]});
    }
  }

  // All warps of the cluster share out the tile, four columns a thread.
  __device__ void write() const {
    const int shift = __ffs(part_.tile_columns / 4) - 1;
    const int first = (threadIdx.x / kWarpSize * gridDim.x + blockIdx.x) * kWarpSize + lane_index();
    const int column = 4 * (first & ((1 << shift) - 1));
    const FourColumns out(part_.out, first_column_ + column, part_.width);
    float4 bias{};
    if (part_.out.bias != nullptr) {
      const auto own = [&](int i) {
        return part_.out.bias[min(first_column_ + column + i, part_.width - 1)];
      };
      bias = {own(0), own(1), own(2), own(3)};
    }
#pragma unroll 1
    for (int row = first >> shift; row < num_rows_; row += gridDim.x * S::kThreads >> shift) {
      float4 sums = total(&shared_sums()[row][column]) + bias;
      if (plan_.is_gated) sums = silu(sums) * total(&shared_sums()[row][S::kHalf + column]);
      if (part_.out.has_gelu)
        sums = {tanh_gelu(sums.x), tanh_gelu(sums.y), tanh_gelu(sums.z), tanh_gelu(sums.w)};
      out.write(first_row_ + row, sums);
    }
  }

 private:
  __device__ bool is_fp8() const { return part_.weights[0].format == WeightFormat::kFp8Block; }
  __device__ char* weights(int stage) const { return stages_ + stage * stage_bytes_; }
  __device__ typename S::Sums& shared_sums() const { return *reinterpret_cast<typename S::Sums*>(stages_); }

  // `input_offset` is that of the warpgroup's rows within a stage.
  template <WeightFormat kFormat>
  __device__ void start_strip(Sums& sums, int stage, int input_offset, bool accumulates) const {
    const uint64_t input = describe_tile(weights(stage) + input_offset);
    begin_products();
#pragma unroll
    for (int k = 0; k < kStripBytes / 32; ++k)
      warpgroup_mma<kFormat>(sums, input + 2 * k, describe_tile(weights(stage)) + 2 * k,
                             accumulates || k > 0);
    commit_products();
  }
  __device__ int input_offset() const { return part_.weight_bytes + warp_index() / 4 * 64 * kStripBytes; }

  template <WeightFormat kFormat>
  __device__ void add_strips(Sums& sums) const {
    const int offset = input_offset();
    StageCursor stage{part_.num_stages};
    int previous = -1;
    wait_for_predecessor();
    pin(sums);
#pragma unroll 1
    for (int strip = first_strip_; strip < end_strip_; ++strip, stage.advance()) {
      context_.filled[stage.index].wait(stage.parity);
      start_strip<kFormat>(sums, stage.index, offset, true);
      wait_for_products<1>();
      if (previous >= 0) context_.emptied[previous].arrive_as_warp();
      previous = stage.index;
    }
    wait_for_products<0>();
    pin(sums);
  }

  // The four lanes that share two rows load the scales of four strips, a turn ahead.
  __device__ void add_scaled_strips(Sums& sums) const {
    const int offset = input_offset();
    const int row = threadIdx.x / kWarpSize * 16 + lane_index() / 4;
    const float* sources[4] = {part_.weights[0].scale_at(first_column_, 0),
                               part_.weights[1].scale_at(first_column_, 0),
                               part_.input_scales[first_row_ + min(row, num_rows_ - 1)],
                               part_.input_scales[first_row_ + min(row + 8, num_rows_ - 1)]};
    float next[4];
    const auto load_scales = [&](int first, int strip) {
#pragma unroll
      for (int i = first; i < first + 2; ++i)
        next[i] = sources[i][min(strip + lane_index() % 4, end_strip_ - 1)];
    };
    for (int strip = first_strip_ + 8 * threadIdx.x; strip < end_strip_; strip += 8 * kWarpgroupSize) {
      prefetch_to_l2(sources[0] + strip);
      prefetch_to_l2(sources[1] + strip);
    }
    load_scales(0, first_strip_);
    wait_for_predecessor();
    load_scales(2, first_strip_);
    float own[4] = {};  // [half, row]
    StageCursor stage{part_.num_stages};
#pragma unroll 1
    for (int strip = first_strip_; strip < end_strip_; ++strip, stage.advance()) {
      context_.filled[stage.index].wait(stage.parity);
      Sums part;
      pin(part);
      start_strip<WeightFormat::kFp8Block>(part, stage.index, offset, false);
      const int turn = (strip - first_strip_) % 4;
      if (turn == 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i) own[i] = next[i / 2] * next[2 + i % 2];
        load_scales(0, strip + 4);
        load_scales(2, strip + 4);
      }
      float scales[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) scales[i] = __shfl_sync(kAllLanes, own[i], turn, 4);
      wait_for_products<0>();
      pin(part);
      context_.emptied[stage.index].arrive_as_warp();
#pragma unroll
      for (int i = 0; i < S::kSide / 2; ++i)
        sums[i / 4][i % 4] += scales[i / (S::kHalf / 2) * 2 + i % 4 / 2] * part[i / 4][i % 4];
    }
  }

  __device__ static float4 total(const float* own) {
    if (gridDim.x == 1) return load_as<float4>(own);
    float4 parts[kMostSplits] = {};
#pragma unroll
    for (int rank = 0; rank < kMostSplits; ++rank) {
      if (rank < gridDim.x) parts[rank] = load_from_block(rank, own);
    }
    float4 sum{};
#pragma unroll
    for (const float4 part : parts) sum = sum + part;
    return sum;
  }

  const Plan& plan_;
  const Part& part_;
  typename S::Context& context_;
  char* stages_;
  int stage_bytes_;
  int first_row_;
  int num_rows_;
  int first_column_;
  int first_strip_;
  int end_strip_;
};

#endif

template <int kGroups>
__global__ void __maxnreg__(kGroups == 1 ? 112 : 168) split_kernel(const __grid_constant__ Plan plan) {
#ifdef QWICK_HOPPER
  extern __shared__ __align__(1024) char memory[];
  release_successor();
  const Block<kGroups> block(plan, memory);
  const int warp = warp_index();
  if (warp < 4 * kGroups) {
    block.multiply();
  } else {
    if (is_elected()) block.fetch();
    __syncwarp();
    wait_for_predecessor();
  }
  __syncwarp();
  gridDim.x == 1 ? __syncthreads() : sync_cluster();
  block.write();
  __syncwarp();
  if (gridDim.x > 1) asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;");
#endif
}

template <int kGroups>
void run(const Gpu& gpu, std::span<const TiledProduct> products) {
  using S = Shape<kGroups>;
  const TiledProduct& last = products.back();
  const int stage_rows = std::min(S::kSide, round_up(last.num_dense_rows, 8));
  Plan plan{
      .num_rows = last.num_dense_rows, .input_bytes = stage_rows * kStripBytes, .is_gated = last.is_gated};
  dim3 grid(1, 0, ceil_div(plan.num_rows, S::kSide));
  int least_strips = INT_MAX;
  for (Part* part = plan.parts; const TiledProduct& product : products) {
    // A few rows beside a large matrix may have more strips. Slim tiles keep them from being the last to end.
    const bool is_slim = &product != &last && product.width <= S::kSide * 2;
    const int columns = is_slim ? S::kSide / 4 : product.is_gated ? S::kHalf : S::kSide;
    const Weights& gate = product.dense[0].weights;
    const Weights& up = product.dense[product.is_gated ? 1 : 0].weights;
    const Rows<uint8_t>& hidden = product.gated_out.bytes;
    *part++ = {.input_boxes = RowBoxes(product.in.bytes, plan.num_rows, S::kSide),
               .weight_boxes = {describe_boxes(gate.values, padded_rows(gate), gate.row_bytes, columns),
                                describe_boxes(up.values, padded_rows(up), up.row_bytes, columns)},
               .weights = {gate, up},
               .input_scales = product.in.scales,
               .width = product.width,
               .tile_columns = columns,
               .weight_bytes = columns * (product.is_gated ? 2 : 1) * kStripBytes,
               .out = product.is_gated
                          ? Destination{Destination::kStoreBf16, hidden.values, hidden.stride / 2}
                          : product.out};
    grid.y += ceil_div(product.width, columns);
    if (&product == products.data()) plan.first_part_tiles = static_cast<int>(grid.y);
    least_strips = std::min(least_strips, gate.num_strips());
  }

  // A cluster must fit within a group of SMs, so large ones leave some places empty.
  const int num_tiles = static_cast<int>(grid.y * grid.z);
  const int places = gpu.num_sms * (kGroups == 1 ? 2 : 1);
  const int fitting = std::max(std::min(places / num_tiles, 2), places * 9 / 10 / num_tiles);
  const int splits = std::clamp(std::min(fitting, least_strips / kLeastSplitStrips), 1, kMostSplits);
  grid.x = splits;

  int bytes = sizeof(typename S::Sums);
  for (Part& part : std::span(plan.parts, products.size())) {
    const int stage_bytes = part.weight_bytes + plan.input_bytes;
    const int overrun = S::kSide * kStripBytes - plan.input_bytes;
    const int wanted = ceil_div(part.weights[0].num_strips(), splits);
    part.num_stages = std::clamp(std::min((S::kRingBytes - overrun) / stage_bytes, wanted), 2, kMostStages);
    bytes = std::max(bytes, part.num_stages * stage_bytes + overrun);
  }
  bytes += sizeof(typename S::Context);
  launch<split_kernel<kGroups>>(
      gpu, {.grid = grid, .threads = S::kThreads, .shared_bytes = bytes, .cluster = splits}, plan);
}

}  // namespace

bool suits_split(const Gpu& gpu, const TiledProduct& product) {
  if (!gpu.is_hopper || product.tiles != nullptr || product.needs_decoding(gpu)) return false;
  if (product.is_gated && product.gated_out.format != WeightFormat::kBf16) return false;
  const int columns = product.width * (product.is_gated ? 2 : 1);
  const int wide_tiles =
      ceil_div(product.num_dense_rows, most_tile_rows(gpu)) * ceil_div(columns, 2 * kWideBoxRows);
  return product.num_dense_rows <= 64 || 2 * wide_tiles <= gpu.num_sms || columns <= kWideBoxRows;
}

void multiply_split(const Gpu& gpu, std::span<const TiledProduct> products) {
  // Large tiles halve the traffic to L2, which is what bounds small ones when there are many.
  const TiledProduct& last = products.back();
  const int small_tiles = ceil_div(last.num_dense_rows, 64) * ceil_div(last.width, last.is_gated ? 32 : 64);
  const bool wants_small = last.num_dense_rows <= 64 || last.width <= 64 || 2 * small_tiles <= gpu.num_sms;
  wants_small ? run<1>(gpu, products) : run<2>(gpu, products);
}

}  // namespace qwick::cuda
