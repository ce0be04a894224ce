#include "quant/fp8_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <random>

namespace qwick {
namespace {

constexpr int kRows = 3 * kFp8Block;
constexpr int kColumns = 2 * kFp8Block;

int block_of(size_t index) {
  return static_cast<int>(index / kColumns / kFp8Block * 2 + index % kColumns / kFp8Block);
}

TEST(Fp8Copy, RoundsEachBlockAtItsOwnScale) {
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kF16}) {
    // Block 0 is all zeros, and each of the others is eight times as large as the one before.
    std::mt19937 random(1);
    std::normal_distribution<float> normal(0, 1e-3F);
    std::vector<uint16_t> bits(size_t{kRows} * kColumns);
    for (size_t i = 0; i < bits.size(); ++i) {
      const float value = block_of(i) == 0 ? 0 : std::ldexp(normal(random), 3 * block_of(i));
      bits[i] = format == WeightFormat::kBf16 ? float_to_bf16(value) : float_to_f16(value);
    }
    const StoredMatrix source{{{format, kRows, kColumns, reinterpret_cast<const std::byte*>(bits.data())}}};
    const Fp8Copy copy(source);
    EXPECT_EQ(copy.matrix().parts[0].format, WeightFormat::kFp8Block);
    EXPECT_EQ(copy.matrix().bytes(), bits.size() + 6 * sizeof(float));
    EXPECT_EQ(copy.matrix().bytes(), Fp8Copy::bytes(source));

    const std::vector<float> exact = source.decode();
    const std::vector<float> rounded = copy.matrix().decode();
    std::vector<float> largest(6);
    for (size_t i = 0; i < exact.size(); ++i)
      largest[block_of(i)] = std::max(largest[block_of(i)], std::abs(exact[i]));
    for (size_t i = 0; i < exact.size(); ++i) {
      // Half a step of three bits, or of the subnormals, which are 2^-9 apart.
      const float bound = std::max(std::abs(exact[i]) / 16, largest[block_of(i)] / kFp8Max / 1024);
      ASSERT_NEAR(rounded[i], exact[i], bound) << i;
    }
  }
}

TEST(Fp8Copy, NeedsOneSixteenBitPartOfWholeBlocks) {
  const StoredRows whole{WeightFormat::kBf16, kRows, kColumns};
  EXPECT_GT(Fp8Copy::bytes({{whole}}), 0);
  EXPECT_EQ(Fp8Copy::bytes({{whole, whole}}), 0);
  EXPECT_EQ(Fp8Copy::bytes({{{WeightFormat::kBf16, kRows + 1, kColumns}}}), 0);
  EXPECT_EQ(Fp8Copy::bytes({{{WeightFormat::kBf16, kRows, 576}}}), 0);
  EXPECT_EQ(Fp8Copy::bytes({{{WeightFormat::kFp8Block, kRows, kColumns}}}), 0);
}

TEST(Fp8Copy, OfDummyWeightsHasTheSameValuesRounded) {
  const StoredMatrix source{{{.rows = kRows, .columns = kColumns, .random = RandomWeights{7, 0.02F}}}};
  const std::vector<float> exact = source.decode();
  const std::vector<float> rounded = Fp8Copy(source).matrix().decode();
  for (size_t i = 0; i < exact.size(); ++i)
    ASSERT_NEAR(rounded[i], exact[i], std::abs(exact[i]) / 14 + 1e-6) << i;
}

}  // namespace
}  // namespace qwick
