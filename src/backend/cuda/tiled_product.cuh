#pragma once

// How a tiled product is cut up, and how its results are written. A tile is kRows output rows by two halves
// of kHalf weight rows: neighbouring ones, or the gate's and the up projection's. A warp holds 16 rows of
// both halves.

#include "backend/cuda/destination.cuh"
#include "backend/cuda/mma.cuh"
#include "backend/cuda/operand.cuh"
#include "backend/cuda/tiled_product.h"

namespace qwick::cuda {

struct TilePlace {
  int first_row;
  int num_rows;
  int first_column;
};

struct Tile : TilePlace {
  const Segment* weights;  // dense or grouped
  int first_weight_row;
  bool is_grouped;
  int row_tile;
};

template <int kRows, int kHalf>
struct Tiling {
  static constexpr int tile_columns(const TiledProduct& product) {
    return product.is_gated ? kHalf : 2 * kHalf;
  }
  static constexpr int column_tiles(const TiledProduct& product) {
    return ceil_div(product.width, tile_columns(product));
  }
  static constexpr int dense_tiles(const TiledProduct& product) {
    return ceil_div(product.num_dense_rows, kRows);
  }
  static constexpr int most_tiles(const TiledProduct& product) {
    return (dense_tiles(product) + product.most_tiles) * column_tiles(product);
  }

  __device__ explicit Tiling(const TiledProduct& product)
      : Tiling(product, dense_tiles(product) + (product.tiles != nullptr ? *product.num_tiles : 0)) {}
  __device__ Tiling(const TiledProduct& product, int row_tiles)
      : product(product), row_tiles(row_tiles), count(row_tiles * column_tiles(product)) {}

  // Tiles that run at the same time form a patch, so that both operands stay in L2.
  __device__ Tile operator[](int index) const {
    constexpr int kBandTiles = 16;
    const int first_in_band = index / (kBandTiles * column_tiles(product)) * kBandTiles;
    const int band_tiles = min(kBandTiles, row_tiles - first_in_band);
    const int within = index - first_in_band * column_tiles(product);
    const int row_tile = first_in_band + within % band_tiles;
    const int first_column = within / band_tiles * tile_columns(product);
    if (product.tiles == nullptr || row_tile < dense_tiles(product)) {
      const int first_row = row_tile * kRows;
      return {{first_row, min(kRows, product.num_dense_rows - first_row), first_column},
              product.dense,
              first_column,
              false,
              row_tile};
    }
    const RowTile rows = product.tiles[row_tile - dense_tiles(product)];
    return {{rows.first_row, rows.num_rows, first_column},
            product.grouped,
            rows.expert * product.width + first_column,
            true,
            row_tile};
  }

  __device__ const Segment& segment(const Tile& tile, int half) const {
    return tile.weights[product.is_gated ? half : 0];
  }
  __device__ int weight_row(const Tile& tile, int half) const {
    return tile.first_weight_row + (product.is_gated ? 0 : half * kHalf);
  }
  __device__ const float* weight_scales(const Tile& tile, int half) const {
    const Weights& weights = segment(tile, half).weights;
    return weights.scale_at(min(weight_row(tile, half), weights.rows - 1), 0);
  }
  __device__ int input_row(const Tile& tile, int row) const {
    return tile.is_grouped && product.sources != nullptr ? product.sources[tile.first_row + row]
                                                         : tile.first_row + row;
  }

  const TiledProduct& product;
  int row_tiles;
  int count;
};

template <int kHalf>
class TileWriter {
 public:
  using Sums = float[kHalf / 8][4];
  static constexpr int kStagingBytes = 16 * kHalf * sizeof(Bf16);

  // `first` is the warp's first row within the tile, and `staging` is its own.
  __device__ TileWriter(const TiledProduct& product, const TilePlace& tile, int first, char* staging)
      : product_(product),
        first_row_(tile.first_row + first),
        num_rows_(tile.num_rows - first),
        first_column_(tile.first_column),
        staging_(staging) {}

  __device__ void write(Sums (&halves)[2]) const {
    if (num_rows_ <= 0) return;
    if (product_.is_gated) {
      write_gated(halves[0], halves[1]);
    } else {
      write_half(halves[0], first_column_);
      write_half(halves[1], first_column_ + kHalf);
    }
  }

 private:
  __device__ void write_gated(Sums& gate, const Sums& up) const {
    float largest[2] = {};
#pragma unroll
    for (int fragment = 0; fragment < kHalf / 8; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        gate[fragment][i] = silu(gate[fragment][i]) * up[fragment][i];
        largest[i / 2] = fmaxf(largest[i / 2], fabsf(gate[fragment][i]));
      }
    }
    const Operand& out = product_.gated_out;
    if (out.format == WeightFormat::kBf16) {
      write_rows(gate, out.bytes, first_column_, [](float a, float b, int) { return pack_bf16(a, b); });
    } else if (out.format == WeightFormat::kF16) {
      write_rows(gate, out.bytes, first_column_, [](float a, float b, int) { return pack_f16(a, b); });
    } else if constexpr (kHalf == kFp8Block) {
      float inverse[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float scale = fp8_scale_for(lane_max<4>(largest[i]));
        inverse[i] = __frcp_rn(scale);
        const int row = lane_index() / 4 + 8 * i;
        if (lane_index() % 4 == 0 && row < num_rows_)
          out.scales[first_row_ + row][first_column_ / kHalf] = scale;
      }
      write_rows(gate, out.bytes, first_column_,
                 [&](float a, float b, int i) { return pack_fp8(a * inverse[i], b * inverse[i]); });
    }
  }

  __device__ void write_half(Sums& sums, int first_column) const {
    const Destination& out = product_.out;
    const int columns_left = product_.width - first_column;
    if (columns_left <= 0) return;
    if (out.bias != nullptr) {
      for_each_value(sums, [&](float& sum, int column) {
        sum += __ldg(out.bias + first_column + min(column, columns_left - 1));
      });
    }
    if (out.has_gelu) for_each_value(sums, [](float& sum, int) { sum = tanh_gelu(sum); });
    if (out.kind == Destination::kStoreBf16 && reinterpret_cast<uintptr_t>(out.values) % 16 == 0 &&
        (columns_left >= kHalf || columns_left % 8 == 0)) {
      write_rows(sums, {static_cast<uint8_t*>(out.values), 2 * out.stride}, first_column,
                 [](float a, float b, int) { return pack_bf16(a, b); });
    } else {
      write_by_fours(sums, first_column);
    }
  }

  // Eight rows at a time go through shared memory in FP32.
  __device__ void write_by_fours(const Sums& sums, int first_column) const {
    constexpr int kPieces = kHalf / 4;
    unsigned lane = lane_index();
    asm volatile("" : "+r"(lane));  // as in write_rows
    const auto staged = [&](int row, int piece) {
      return staging_ + (row * kPieces + (piece ^ row % 4 * 2)) * 16;
    };
    const FourColumns out(product_.out, first_column + lane % kPieces * 4, product_.width);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      __syncwarp();
#pragma unroll
      for (int fragment = 0; fragment < kHalf / 8; ++fragment) {
        store_as(staged(lane / 4, 2 * fragment + lane % 4 / 2) + lane % 2 * 8,
                 float2{sums[fragment][2 * i], sums[fragment][2 * i + 1]});
      }
      __syncwarp();
      constexpr int kRowsAPass = kWarpSize / kPieces;
      float4 fours[8 / kRowsAPass];
#pragma unroll
      for (int pass = 0; pass < 8 / kRowsAPass; ++pass)
        fours[pass] = load_as<float4>(staged(pass * kRowsAPass + lane / kPieces, lane % kPieces));
#pragma unroll
      for (int pass = 0; pass < 8 / kRowsAPass; ++pass) {
        const int row = 8 * i + pass * kRowsAPass + lane / kPieces;
        if (row < num_rows_) out.write(first_row_ + row, fours[pass]);
      }
    }
  }

  template <typename Visit>
  __device__ static void for_each_value(Sums& sums, Visit visit) {
#pragma unroll
    for (int fragment = 0; fragment < kHalf / 8; ++fragment) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(sums[fragment][i], 8 * fragment + 2 * (lane_index() % 4) + i % 2);
      }
    }
  }

  // Goes through shared memory, so that each lane stores 16 neighbouring bytes.
  template <typename Pack>
  __device__ void write_rows(const Sums& sums, Rows<uint8_t> out, int first_column, Pack pack) const {
    constexpr int kValueBytes = sizeof(pack(0, 0, 0)) / 2;
    constexpr int kRowBytes = kHalf * kValueBytes;
    constexpr int kPieces = kRowBytes / 16;
    unsigned lane = lane_index();
    asm volatile("" : "+r"(lane));  // or the compiler keeps all these addresses from tile to tile, and spills
    __syncwarp();
#pragma unroll
    for (int fragment = 0; fragment < kHalf / 8; ++fragment) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int byte = (8 * fragment + 2 * (lane % 4)) * kValueBytes;
        store_as(staging_ + swizzled<kRowBytes>(lane / 4 + 8 * i, byte / 16) + byte % 16,
                 pack(sums[fragment][2 * i], sums[fragment][2 * i + 1], i));
      }
    }
    __syncwarp();
    const int piece = lane % kPieces;
    const int byte = first_column * kValueBytes + 16 * piece;
#pragma unroll
    for (int pass = 0; pass < 16 * kPieces / kWarpSize; ++pass) {
      const int row = pass * (kWarpSize / kPieces) + lane / kPieces;
      const uint4 values = load_as<uint4>(staging_ + swizzled<kRowBytes>(row, piece));
      if (row < num_rows_ && byte < product_.width * kValueBytes)
        store_as(out[first_row_ + row] + byte, values);
    }
  }

  const TiledProduct& product_;
  int first_row_;
  int num_rows_;
  int first_column_;
  char* staging_;
};

}  // namespace qwick::cuda
