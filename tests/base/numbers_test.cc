#include "base/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace qwick {
namespace {

TEST(Numbers, KnownValues) {
  EXPECT_EQ(f16_to_float(0x3c00), 1.F);
  EXPECT_EQ(f16_to_float(0x0001), 0x1p-24F);
  EXPECT_EQ(f16_to_float(0xfbff), -65504.F);
  EXPECT_TRUE(std::isinf(f16_to_float(0x7c00)));
  EXPECT_EQ(fp8_to_float(0x38), 1.F);
  EXPECT_EQ(fp8_to_float(0x01), 0x1p-9F);
  EXPECT_EQ(fp8_to_float(0xfe), -448.F);
  EXPECT_TRUE(std::isnan(fp8_to_float(0x7f)));
  EXPECT_EQ(float_to_fp8(1e9F), 0x7e);
  EXPECT_TRUE(std::isnan(bf16_to_float(float_to_bf16(std::bit_cast<float>(0x7fffffffU)))));
}

// Each value comes back, with either sign, and the point half way to the next goes to the even one of the
// two.
template <typename Widen, typename Narrow>
void expect_ties_to_even(Widen widen, Narrow narrow, int largest) {
  for (int bits = 0; bits < largest; ++bits) {
    ASSERT_EQ(narrow(widen(bits)), bits);
    ASSERT_EQ(narrow(-widen(bits)), bits | 1 << (8 * sizeof(narrow(0)) - 1));
    ASSERT_EQ(narrow(widen(bits) / 2 + widen(bits + 1) / 2), bits + bits % 2);
  }
}

TEST(Numbers, NarrowingRoundsTiesToEven) {
  expect_ties_to_even(fp8_to_float, float_to_fp8, 0x7e);
  expect_ties_to_even(f16_to_float, float_to_f16, 0x7bff);
  expect_ties_to_even(bf16_to_float, float_to_bf16, 0x7f7f);
}

}  // namespace
}  // namespace qwick
