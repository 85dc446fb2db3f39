#include "ir/op.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "ir/scalar_math.h"

namespace flyback {
namespace {

constexpr std::int64_t kLowest = std::numeric_limits<std::int64_t>::min();

double real(Scalar value, DType dtype) { return std::get<double>(convert(value, dtype)); }
std::int64_t whole(Scalar value, DType dtype) { return std::get<std::int64_t>(convert(value, dtype)); }

TEST(Convert, RoundsFloatsToEven) {
  EXPECT_EQ(real(2049.0, DType::Float16), 2048);
  EXPECT_EQ(real(2051.0, DType::Float16), 2052);
  EXPECT_EQ(real(65519.0, DType::Float16), 65504);
  EXPECT_EQ(real(65520.0, DType::Float16), HUGE_VAL);
  EXPECT_EQ(real(0x1.8p-24, DType::Float16), 0x1p-23);
  EXPECT_TRUE(same_bits(convert(-0x1p-25, DType::Float16), -0.0));
  EXPECT_EQ(real(257, DType::BFloat16), 256);
  EXPECT_EQ(real(0.1, DType::Float32), double{0.1F});
  EXPECT_EQ(real(-1e39, DType::Float32), -HUGE_VAL);
}

TEST(Convert, WrapsTruncatesAndTests) {
  EXPECT_EQ(whole(-1, DType::UInt8), 255);
  EXPECT_EQ(whole(200, DType::Int8), -56);
  EXPECT_EQ(whole(-2.9, DType::Int32), -2);
  EXPECT_EQ(whole(256, DType::Bool), 1);
  EXPECT_EQ(whole(-0.0, DType::Bool), 0);
  EXPECT_EQ(whole(std::nan(""), DType::Bool), 1);
}

TEST(Scalar, IdentitiesAndBits) {
  EXPECT_EQ(identity(Reduction::Max, DType::Int8), Scalar(-128));
  EXPECT_EQ(identity(Reduction::ArgMax, DType::Int64), Scalar(kLowest));
  EXPECT_EQ(identity(Reduction::Max, DType::UInt8), Scalar(0));
  EXPECT_EQ(identity(Reduction::Min, DType::Float16), Scalar(HUGE_VAL));
  EXPECT_EQ(identity(Reduction::Prod, DType::Float32), Scalar(1.0));
  EXPECT_TRUE(same_bits(std::nan(""), std::nan("")));
  EXPECT_FALSE(same_bits(0.0, -0.0));
  EXPECT_FALSE(same_bits(0.0, 0));
}

TEST(Scalar, EdgesOfTheOps) {
  const auto run = [](Op op, DType dtype, const std::vector<Scalar>& x) { return evaluate_op(op, dtype, x); };
  EXPECT_EQ(run(Op::Div, DType::Int64, {kLowest, -1}), Scalar(kLowest));
  EXPECT_EQ(run(Op::Div, DType::Int32, {-7, 2}), Scalar(-3));
  EXPECT_EQ(run(Op::Rem, DType::Int32, {-7, 2}), Scalar(-1));
  EXPECT_EQ(run(Op::Shl, DType::Int32, {1, 32}), Scalar(0));
  EXPECT_EQ(run(Op::Shr, DType::Int32, {-8, -1}), Scalar(-1));
  EXPECT_EQ(run(Op::Not, DType::Bool, {1}), Scalar(0));
  EXPECT_EQ(run(Op::Add, DType::Float32, {0x1p24, 1.0}), Scalar(0x1p24));
  EXPECT_EQ(run(Op::Rint, DType::Float64, {2.5}), Scalar(2.0));
  EXPECT_EQ(run(Op::Le, DType::Float32, {std::nan(""), 1.0}), Scalar(0));
  EXPECT_TRUE(std::isnan(std::get<double>(run(Op::Min, DType::Float32, {std::nan(""), 1.0}))));
  EXPECT_TRUE(std::isnan(std::get<double>(run(Op::Max, DType::Float32, {1.0, std::nan("")}))));
}

}  // namespace
}  // namespace flyback
