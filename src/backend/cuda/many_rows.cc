#include "backend/cuda/many_rows.h"

#include <algorithm>

namespace qwick::cuda {
namespace {

// Weights that take the same operand as the network's first product.
Weights input_weights(const FeedForwardSegments& weights) {
  Weights like = weights.gate.weights;
  if (weights.needs_decoding()) like.format = WeightFormat::kBf16;
  return like;
}

bool can_share_launches(const FeedForwardSegments& a, const FeedForwardSegments& b) {
  if (a.needs_decoding() || b.needs_decoding()) {
    return a.needs_decoding() && b.needs_decoding() && is_packed(a.down.weights.format) &&
           is_packed(b.down.weights.format);
  }
  return a.gate.weights.format == b.gate.weights.format && a.down.weights.format == b.down.weights.format;
}

}  // namespace

ManyRows::ManyRows(const Gpu& gpu, const ModelConfig& config, const StepLimits& limits, Arena& arena)
    : gpu_(gpu), shape_(config.feed_forward), hidden_size_(config.hidden_size) {
  const size_t rows = limits.max_rows;
  const size_t widest =
      std::max({2 * hidden_size_, config.attention.output_width(), config.delta.output_width()});
  inputs_.bf16.bytes.values = arena.take<uint8_t>(rows * widest * sizeof(Bf16));
  inputs_.f16.bytes.values = arena.take<uint8_t>(rows * widest * sizeof(Bf16));
  inputs_.fp8.bytes.values = arena.take<uint8_t>(rows * widest);
  inputs_.fp8.scales.values = arena.take<float>(rows * widest / kFp8Block);

  // Every format has the same stride here, so that rows of the shared and the routed experts never overlap.
  const size_t pairs = rows * (shape_.num_chosen + 1);
  hidden_.bytes = {arena.take<uint8_t>(pairs * shape_.width * sizeof(Bf16)), 2 * shape_.width};
  hidden_.scales = {arena.take<float>(pairs * (shape_.width / kFp8Block)), shape_.width / kFp8Block};
  if (shape_.num_experts == 0) return;
  expert_results_ = {arena.take<Bf16>(pairs * hidden_size_), hidden_size_};
  routing_ = {.pairs = {arena.take<RoutedPair>(pairs), shape_.num_chosen + 1},
              .expert_counts = arena.take<int32_t>(kMaxExperts * kExpertCountStride),
              .sources = arena.take<int32_t>(pairs),
              .tiles = arena.take<RowTile>(most_row_tiles(gpu, shape_, limits.max_rows)),
              .num_tiles = arena.take<int32_t>(1)};
}

void ManyRows::want(const Weights& weights, Operands& operands) const {
  const WeightFormat format = operand_format(gpu_, weights.format);
  Operand& operand = operands.in(format) = inputs_.in(format);
  operand.bytes.stride = weights.columns() * static_cast<int>(value_bytes(format));
  operand.scales.stride = weights.columns() / kFp8Block;
}

void ManyRows::multiply_segments(const Operands& in, int num_rows, const CudaMatrix& weights,
                                 const Destination& out) const {
  for (const Segment& segment : weights.segments) {
    TiledProduct product{.dense = {segment},
                         .width = segment.weights.rows,
                         .num_dense_rows = num_rows,
                         .in = in.in(operand_format(gpu_, segment.weights.format)),
                         .order = weights.segments.size() == 1 ? TiledProduct::kAlone
                                  : segment.first_row == 0     ? TiledProduct::kFirst
                                                               : TiledProduct::kLater,
                         .out = out};
    const size_t value_size = out.kind == Destination::kStoreBf16 ? sizeof(Bf16) : sizeof(float);
    product.out.values = static_cast<std::byte*>(out.values) + segment.first_row * value_size;
    if (out.bias != nullptr) product.out.bias += segment.first_row;
    multiply(gpu_, product);
  }
}

void ManyRows::project(const NormedRows& in, const CudaMatrix& weights, const Destination& out) const {
  Operands operands;
  for (const Segment& segment : weights.segments) want(segment.weights, operands);
  make_operands(gpu_, in, operands);
  multiply_segments(operands, in.num_rows, weights, out);
}

void ManyRows::project(Rows<Bf16> in, int num_rows, const CudaMatrix& weights, const Destination& out) const {
  Operands operands;
  for (const Segment& segment : weights.segments) want(segment.weights, operands);
  operands.bf16.bytes = {};
  if (operands.f16.bytes.values != nullptr || operands.fp8.bytes.values != nullptr) {
    make_operands(gpu_, in, num_rows, weights.segments.front().weights.columns(), operands);
  }
  operands.bf16.bytes = {reinterpret_cast<uint8_t*>(in.values), 2 * in.stride};
  multiply_segments(operands, num_rows, weights, out);
}

std::array<TiledProduct, 2> ManyRows::feed_forward_products(const Operands& in,
                                                            const FeedForwardSegments& weights) const {
  Operand hidden = hidden_;
  hidden.format =
      weights.needs_decoding() ? WeightFormat::kBf16 : operand_format(gpu_, weights.down.weights.format);
  return {TiledProduct{.dense = {weights.gate, weights.up},
                       .width = shape_.width,
                       .in = in.in(operand_format(gpu_, input_weights(weights).format)),
                       .is_gated = true,
                       .gated_out = hidden},
          TiledProduct{.dense = {weights.down},
                       .width = hidden_size_,
                       .in = hidden,
                       .out = {Destination::kStoreBf16, expert_results_.values, expert_results_.stride}}};
}

void ManyRows::feed_forward(const NormedRows& in, const FeedForwardSegments& weights) const {
  Operands operands;
  want(input_weights(weights), operands);
  make_operands(gpu_, in, operands);
  auto products = feed_forward_products(operands, weights);
  products[1].out = {Destination::kAddF32, in.residual.values, in.residual.stride};
  for (TiledProduct& product : products) {
    product.num_dense_rows = in.num_rows;
    multiply(gpu_, product);
  }
}

void ManyRows::mix_experts(const DeviceStep& step, const NormedRows& in, Rows<float> scores,
                           const FeedForwardSegments& routed, const FeedForwardSegments& shared) const {
  Operands operands;
  want(input_weights(routed), operands);
  want(input_weights(shared), operands);
  make_operands(gpu_, in, operands);
  sort_by_expert(gpu_, step, in.num_rows, shape_, scores, routing_);

  const bool share_launches = can_share_launches(routed, shared);
  auto shared_products = feed_forward_products(operands, shared);
  auto routed_products = feed_forward_products(operands, routed);
  routed_products[0].sources = routing_.sources;
  for (size_t i = 0; i < 2; ++i) {
    TiledProduct& product = routed_products[i];
    std::ranges::copy(product.dense, product.grouped);
    std::ranges::copy(shared_products[i].dense, product.dense);
    product.tiles = routing_.tiles;
    product.num_tiles = routing_.num_tiles;
    product.most_tiles = most_row_tiles(gpu_, shape_, in.num_rows);
    product.num_grouped_rows = in.num_rows * shape_.num_chosen;
    (share_launches ? product : shared_products[i]).num_dense_rows = in.num_rows;
    if (!share_launches) multiply(gpu_, shared_products[i]);
    multiply(gpu_, product);
  }
  add_expert_results(gpu_, step, in.num_rows, hidden_size_, expert_results_, routing_, in.residual);
}

}  // namespace qwick::cuda
