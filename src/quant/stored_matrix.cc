#include "quant/stored_matrix.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "base/mapped_file.h"

namespace qwick {
namespace {

template <typename T>
T load(const std::byte* values, size_t index) {
  T value;
  std::memcpy(&value, values + index * sizeof(T), sizeof(T));
  return value;
}

float decode_value(WeightFormat format, const std::byte* values, size_t index) {
  switch (format) {
    case WeightFormat::kF32: return load<float>(values, index);
    case WeightFormat::kBf16: return bf16_to_float(load<uint16_t>(values, index));
    case WeightFormat::kF16: return f16_to_float(load<uint16_t>(values, index));
    case WeightFormat::kFp8Block: return fp8_to_float(load<uint8_t>(values, index));
  }
  return 0;
}

template <WeightFormat kFormat>
void draw(RandomWeights random, size_t first, size_t count, std::byte* out) {
  for (size_t i = 0; i < count; ++i) {
    const uint16_t bits = random.bits(kFormat, first + i);
    std::memcpy(out + i * value_bytes(kFormat), &bits, value_bytes(kFormat));
  }
}

}  // namespace

size_t StoredRows::num_scales() const {
  return format == WeightFormat::kFp8Block ? static_cast<size_t>(rows / kFp8Block) * (columns / kFp8Block)
                                           : 0;
}

StoredRows StoredRows::slice(int first, int count) const {
  if (format == WeightFormat::kFp8Block && (first % kFp8Block != 0 || count % kFp8Block != 0)) {
    throw Error("cannot take FP8 rows {} to {}: they share a block of scales with others", first,
                first + count);
  }
  StoredRows part = *this;
  part.rows = count;
  if (random) {
    part.random->seed = random_bits(random->seed, first);
    return part;
  }
  part.values += first * row_bytes();
  if (scales != nullptr)
    part.scales += (first / kFp8Block) * (columns / kFp8Block) * value_bytes(scale_format);
  return part;
}

void StoredRows::copy_values(int first, int count, std::byte* out) const {
  if (random) {
    const auto draw_format = format == WeightFormat::kFp8Block ? draw<WeightFormat::kFp8Block>
                             : format == WeightFormat::kF16    ? draw<WeightFormat::kF16>
                                                               : draw<WeightFormat::kBf16>;
    draw_format(*random, static_cast<size_t>(first) * columns, static_cast<size_t>(count) * columns, out);
    return;
  }
  const std::span source(values + first * row_bytes(), count * row_bytes());
  std::memcpy(out, source.data(), source.size());
  if (file != nullptr) file->release(source);
}

void StoredRows::copy_scales(std::span<float> out) const {
  for (size_t i = 0; i < num_scales(); ++i) {
    out[i] = random ? random->fp8_scale() : decode_value(scale_format, scales, i);
  }
}

std::vector<float> StoredRows::decode() const {
  std::vector<std::byte> stored(rows * row_bytes());
  copy_values(0, rows, stored.data());
  std::vector<float> block_scales(num_scales());
  copy_scales(block_scales);
  std::vector<float> decoded(static_cast<size_t>(rows) * columns);
  for (size_t row = 0, i = 0; i < decoded.size(); ++row) {
    for (int column = 0; column < columns; ++column, ++i) {
      decoded[i] = decode_value(format, stored.data(), i);
      if (!block_scales.empty()) {
        decoded[i] *= block_scales[row / kFp8Block * (columns / kFp8Block) + column / kFp8Block];
      }
    }
  }
  return decoded;
}

int StoredMatrix::rows() const {
  int total = 0;
  for (const StoredRows& part : parts) total += part.rows;
  return total;
}

size_t StoredMatrix::bytes() const {
  size_t total = 0;
  for (const StoredRows& part : parts) total += part.bytes();
  return total;
}

std::vector<float> StoredMatrix::decode() const {
  std::vector<float> decoded;
  for (const StoredRows& part : parts) std::ranges::copy(part.decode(), std::back_inserter(decoded));
  return decoded;
}

std::vector<StoredMatrix> StoredMatrix::segments() const {
  std::vector<StoredMatrix> runs;
  for (const StoredRows& part : parts) {
    if (runs.empty() || runs.back().parts.back().format != part.format) runs.emplace_back();
    runs.back().parts.push_back(part);
  }
  return runs;
}

}  // namespace qwick
