#pragma once

// A warp's sums in decode_and_multiply. Fragment f of a panel holds output columns 2 g and 2 g + 1 (values 0
// and 2, 1 and 3) of rows 8 f + 2 t and 8 f + 2 t + 1.

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/integer_decode.cuh"
#include "backend/cuda/integer_plan.h"

namespace qwick::cuda::packed {

struct Tile {
  int first_row;
  int num_rows;  // 0 after a block's last tile
  int first_column;
  int expert;  // -1 for the dense weights

  __device__ const Weights& weights(const ProductPlan& plan, int panel) const {
    return plan.weights[expert >= 0][panel];
  }
  // Panels past the product's width repeat its last.
  __device__ int weight_row(const ProductPlan& plan, int warp, int panel) const {
    return max(expert, 0) * plan.width +
           min(first_column + plan.panel_column(warp, panel), (plan.width - 1) / kRows * kRows);
  }
};

// The first kUsed fragments of `sums` += a * b^T, for 16 columns of each.
template <int kUsed, int kFragments>
__device__ void warpgroup_mma_from_registers(float (&sums)[kFragments][4], uint4 a, uint64_t b) {
#define QWICK_WGMMA(fragments, n, operands)                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32.bf16.bf16 {" QWICK_NAMES_##fragments \
               "}, " operands ", 1, 1, 1, 0;"                                                      \
               : QWICK_SUMS_##fragments(0)                                                         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
  if constexpr (kUsed == 4) {
    QWICK_WGMMA(4, "32", "{%16, %17, %18, %19}, %20");
  } else if constexpr (kUsed == 8) {
    QWICK_WGMMA(8, "64", "{%32, %33, %34, %35}, %36");
  } else {
    QWICK_WGMMA(16, "128", "{%64, %65, %66, %67}, %68");
  }
#undef QWICK_WGMMA
}

template <int kFragments, bool kUsesWarpgroups>
class Sums {
 public:
  // Adds a step of both panels. The first meets the rows at `input`, and the second those `gap` further on.
  __device__ __forceinline__ void add(int num_rows, StepWeights (&weights)[2], const char* input, int gap) {
    const char* const inputs[2] = {input, input + gap};
    if constexpr (!kUsesWarpgroups) {
#pragma unroll
      for (int block = 0; block < kFragments / 2; ++block) {
        if (block > 0 && 16 * block >= num_rows) break;
#pragma unroll
        for (int k = 0; k < kStepColumns / 16; ++k) {
          uint4 rows = load_b<kStripBytes>(inputs[0], block, k);
          mma_block(sums_[0], block, weights[0][k], rows);
          if (gap != 0) rows = load_b<kStripBytes>(inputs[1], block, k);
          mma_block(sums_[1], block, weights[1][k], rows);
        }
      }
    } else if (kFragments == 4 || num_rows <= 32) {
      add_as_warpgroup<4>(weights, inputs);
    } else if constexpr (kFragments == 16) {
      num_rows <= 64 ? add_as_warpgroup<8>(weights, inputs) : add_as_warpgroup<16>(weights, inputs);
    }
  }

  // Scales the sums, and adds those of all splits up in the first. `scratch` is of the warp four further on,
  // which hands its sums to this one; it takes as many as BlockScales[2] has room for at a time.
  __device__ void complete(const ProductPlan& plan, const Tile& tile, int warp, float4* scratch) {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const Weights& weights = tile.weights(plan, panel);
      float factors[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = min(tile.weight_row(plan, warp, panel) + lane_index() / 4 * 2 + i, weights.rows - 1);
        factors[i] = (is_packed(weights.format) ? kRebias : 1) *
                     (has_row_scales(weights.format) ? weights.scales[row] : 1);
      }
      for_each_value([&](int fragment, int i) { sums_[panel][fragment][i] *= factors[i / 2]; });
    }
    if (plan.splits == 1) return;
    const auto meet = [] { sync_some<1, kMultipliers * kWarpSize>(); };
    constexpr int kAtOnce = 2 * sizeof(BlockScales) / sizeof(float4) / kLanes;
    constexpr int kSplitFragments = kFragments < kMostInputRows / 16 ? kFragments : kMostInputRows / 16;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 2 * kSplitFragments; first += kAtOnce) {
      if (warp < 4) meet();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float(&own)[4] = sums_[(first + i) % 2][(first + i) / 2];
        float4& other = scratch[i * kLanes + lane_index()];
        if (warp >= 4) {
          other = {own[0], own[1], own[2], own[3]};
        } else {
          const float4 total = other + float4{own[0], own[1], own[2], own[3]};
          memcpy(own, &total, sizeof(total));
        }
      }
      if (warp >= 4) meet();
      meet();
    }
    if (plan.splits == 4)
      for_each_value([&](int fragment, int i) { sums_[0][fragment][i] += sums_[1][fragment][i]; });
  }

  __device__ void write(const ProductPlan& plan, const Tile& tile, int warp) {
    if (plan.split_of(warp, 0) > 0) return;
    if (plan.is_gated) {
      for_each_value([&](int fragment, int i) {
        sums_[0][fragment][i] = silu(sums_[0][fragment][i]) * sums_[1][fragment][i];
      });
    }
    const int num_panels = plan.is_gated || plan.splits == 4 ? 1 : 2;
#pragma unroll 1
    for (int panel = 0; panel < num_panels; ++panel) {
      const int column = tile.first_column + plan.panel_column(warp, panel) + lane_index() / 4 * 2;
      if (column < plan.width) write_first(plan, tile, column);
      for_each_value([&](int fragment, int i) { sums_[0][fragment][i] = sums_[1][fragment][i]; });
    }
  }

 private:
  template <int kUsed>
  __device__ __forceinline__ void add_as_warpgroup(StepWeights (&weights)[2],
                                                   const char* const (&inputs)[2]) {
    fence_async_proxy();
    pin(weights[0]);
    pin(weights[1]);
    pin(sums_[0]);
    pin(sums_[1]);
    begin_products();
#pragma unroll
    for (int k = 0; k < kStepColumns / 16; ++k) {
#pragma unroll
      for (int panel = 0; panel < 2; ++panel) {
        warpgroup_mma_from_registers<kUsed>(sums_[panel], weights[panel][k],
                                            describe_tile(inputs[panel]) + 2 * k);
      }
    }
    commit_products();
    wait_for_products<0>();
    pin(sums_[0]);
    pin(sums_[1]);
  }

  template <typename Visit>
  __device__ static void for_each_value(Visit visit) {
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(fragment, i);
    }
  }

  // The first panel's sums go to `column` and the next. Eight lanes fill a sector between them.
  __device__ void write_first(const ProductPlan& plan, const Tile& tile, int column) {
    const Destination& out = plan.out;
    const bool has_next = column + 1 < plan.width;
    auto& sums = sums_[0];
    if (out.bias != nullptr) {
      const float biases[2] = {out.bias[column], out.bias[column + has_next]};
      for_each_value([&](int fragment, int i) { sums[fragment][i] += biases[i / 2]; });
    }
    if (out.has_gelu)
      for_each_value([&](int fragment, int i) { sums[fragment][i] = tanh_gelu(sums[fragment][i]); });
    const int own_row = 2 * (lane_index() % 4);
    const auto write_rows = [&](auto* values, auto write) {
      values += static_cast<ptrdiff_t>(tile.first_row + own_row) * out.stride + column;
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (8 * fragment + i < tile.num_rows - own_row)
            write(values + (8 * fragment + i) * out.stride, float2{sums[fragment][i], sums[fragment][i + 2]});
        }
      }
    };
    auto* narrow = static_cast<Bf16*>(out.values);
    auto* floats = static_cast<float*>(out.values);
    const bool is_pair = has_next && reinterpret_cast<uintptr_t>(out.values) % sizeof(float2) == 0;
    if (plan.out_holds_gate) {
      write_rows(narrow, [](Bf16* at, float2 pair) {
        const float2 gates = unpack_bf16(load_as<uint32_t>(at));
        store_as(at, pack_bf16(silu(gates.x) * pair.x, silu(gates.y) * pair.y));
      });
    } else if (is_pair && out.kind == Destination::kStoreBf16) {
      write_rows(narrow, [](Bf16* at, float2 pair) { store_as(at, pack_bf16(pair.x, pair.y)); });
    } else if (is_pair && out.kind == Destination::kStoreF32) {
      write_rows(floats, [](float* at, float2 pair) { store_as(at, pair); });
    } else if (is_pair) {
      write_rows(floats, [](float* at, float2 pair) { add_to(at, pair); });
    } else {
#pragma unroll 1
      for (int next = 0; next <= has_next; ++next) {
        if (out.kind == Destination::kStoreBf16) {
          write_rows(narrow + next, [](Bf16* at, float2 pair) { *at = to_bf16(pair.x); });
        } else {
          write_rows(floats + next, [&](float* at, float2 pair) {
            out.kind == Destination::kAddF32 ? add_to(at, pair.x) : store_as(at, pair.x);
          });
        }
        for_each_value([&](int fragment, int i) { sums[fragment][i] = sums[fragment][i | 2]; });
      }
    }
  }

  float sums_[2][kFragments][4] = {};
};

}  // namespace qwick::cuda::packed
