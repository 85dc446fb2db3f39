// Every operation and conversion against the interpreter, in vectors and in scalars.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "harness.h"
#include "ir/interpret.h"
#include "ir/parse.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

std::vector<double> awkward_values(DType type) {
  if (type == DType::Bool) return {0, 1};
  if (is_float(type)) {
    return {0.0, -0.0,  1,    -1,    0.5, -0.5, 1.5,   2.5,       -2.5,       0.3,
            3,   -7.25, 88.5, 1e-40, -95, 1e30, -1e30, kInfinity, -kInfinity, kNan};
  }
  const double lowest = -std::ldexp(1, 8 * bytes_of(type) - 1);
  return {0, 1, -1, 2, -2, 7, -7, 31, 32, 63, 64, 100000, lowest, -lowest - 1024};
}

// Applies the wanted ops to b0, b1 and b2: in vectors along i1, and to the first of each row as a scalar.
void expect_ops_as_interpreted(DType type, bool (*wanted)(Op), double tolerance) {
  std::string text = "i0 < 150\ni1 < 16\n";
  int output = 4;
  for (const std::string form : {"vector", "scalar"}) {
    const std::string index = form == "vector" ? "[16*i0 + i1]\n" : "[16*i0]\n";
    for (int input = 0; input < 4; ++input) {
      text += concat(form, input, ": ", input == 3 ? DType::Bool : type, " = load b", input, index);
    }
    for (std::size_t i = 0; i < kOps.size(); ++i) {
      const auto op = static_cast<Op>(i);
      if (!accepts(info(op).domain, type) || !wanted(op) || op == Op::TanhPlusOne) continue;
      const bool divides = is_integer(type) && (op == Op::Div || op == Op::Rem);
      std::string operands = concat(form, op == Op::Where ? 3 : 0);
      for (int input = 1; input < info(op).arity; ++input) operands += concat(", ", form, divides ? 2 : input);
      const DType result = info(op).gives_bool ? DType::Bool : type;
      text += concat(form, "_", op, ": ", result, " = ", op, " ", operands, "\n");
      text += concat("write ", result, " b", output++, "[16*i0 + i1] = ", form, "_", op, "\n");
    }
  }
  SCOPED_TRACE(text);
  const std::vector<double> values = awkward_values(type);
  std::vector<double> divisors = values;
  if (is_integer(type)) std::erase(divisors, 0);
  expect_as_interpreted(
      text, {.schedule = "pointwise", .tolerance = tolerance, .choices = {{0, values}, {1, values}, {2, divisors}}});
}

bool is_approximate(Op op) { return (op >= Op::Rsqrt && op <= Op::Y1) || (op >= Op::Quotient && op <= Op::Hypot); }

TEST(CpuOps, ExactOnesGiveTheSameBits) {
  for (const DType type : {DType::Bool, DType::Int32, DType::Int64, DType::Float32, DType::Float64}) {
    expect_ops_as_interpreted(type, [](Op op) { return !is_approximate(op); }, 0);
  }
}

TEST(CpuOps, ApproximateOnesKeepTheirSpecialValues) {
  expect_ops_as_interpreted(DType::Float32, is_approximate, 5e-7);
  expect_ops_as_interpreted(DType::Float64, is_approximate, 1e-15);
}

TEST(CpuConversions, GoBetweenAllTypes) {
  const std::vector<DType> types{DType::Bool,  DType::UInt8,   DType::Int8,     DType::Int16,   DType::Int32,
                                 DType::Int64, DType::Float16, DType::BFloat16, DType::Float32, DType::Float64};
  for (const int most_bytes : {4, 8}) {
    std::string text = "i0 < 61\n";
    int buffer = 0;
    for (const DType from : types) {
      if (bytes_of(from) > most_bytes) continue;
      text += concat("from_", from, ": ", compute_type(from), " = load ", from, " b", buffer++, "[i0]\n");
      for (const DType to : types) {
        const bool is_same_step = compute_type(from) == compute_type(to);
        if (bytes_of(to) > most_bytes || (from != compute_type(from) && to != compute_type(to))) continue;
        const std::string name = is_same_step ? concat("from_", from) : concat(from, "_as_", to);
        if (!is_same_step) text += concat(name, ": ", compute_type(to), " = convert from_", from, "\n");
        text += concat("write ", to, " b", buffer++, "[i0] = ", name, "\n");
        if (!is_same_step || to == compute_type(to)) continue;
        text += concat("round_", to, ": ", compute_type(to), " = round ", to, " ", name, "\n");
        text += concat("write ", compute_type(to), " b", buffer++, "[i0] = round_", to, "\n");
      }
    }
    expect_as_interpreted(text, {most_bytes == 4 ? "pointwise, 8 lanes" : "pointwise, 4 lanes"});
  }
}

TEST(CpuConversions, RoundHalfPrecisionToNearestEven) {
  for (const DType half : {DType::Float16, DType::BFloat16}) {
    // Every half is widened, and then narrowed from the tie above it, and from each side of that.
    const Kernel widen = parse_kernel(concat("i0 < 65536\nx: f32 = load ", half, " b0[i0]\nwrite f32 b1[i0] = x"));
    const Kernel narrow = parse_kernel(concat("i0 < 196608\nx: f32 = load b0[i0]\nwrite ", half, " b1[i0] = x"));
    const auto bytes = [](auto& elements) { return std::as_writable_bytes(std::span(elements)); };
    std::vector<std::uint16_t> halves(65536);
    for (std::size_t i = 0; i < halves.size(); ++i) halves[i] = static_cast<std::uint16_t>(i);
    std::vector<float> exact(halves.size());
    interpret(widen, {bytes(halves), bytes(exact)});
    std::vector<float> ties;
    for (std::size_t i = 0; i < exact.size(); ++i) {
      const bool is_last = i > 0 && std::isinf(exact[(i + 1) % exact.size()]);
      const float tie = exact[i] + (is_last ? exact[i] - exact[i - 1] : exact[(i + 1) % exact.size()] - exact[i]) / 2;
      ties.insert(ties.end(), {tie, std::nextafter(tie, 0.0F), std::nextafter(tie, 2 * tie)});
    }
    std::vector<std::uint16_t> expected(ties.size());
    interpret(narrow, {bytes(ties), bytes(expected)});

    for (const CpuIsa isa : runnable_isas()) {
      std::vector<float> widened(exact.size());
      ASSERT_EQ(BuiltKernel(widen, isa).run({halves.data(), widened.data()}), CpuStatus::Ok);
      for (std::size_t i = 0; i < exact.size(); ++i) {
        ASSERT_TRUE(std::isnan(exact[i]) ? std::isnan(widened[i]) : same_bits(widened[i], exact[i])) << i;
      }
      std::vector<std::uint16_t> narrowed(ties.size());
      ASSERT_EQ(BuiltKernel(narrow, isa).run({ties.data(), narrowed.data()}), CpuStatus::Ok);
      for (std::size_t i = 0; i < ties.size(); ++i) {
        ASSERT_TRUE(std::isnan(ties[i]) ? std::isnan(exact[narrowed[i]]) : narrowed[i] == expected[i]) << ties[i];
      }
    }
  }
}

// The worst error in units in the last place, over a million floats spread across all exponents.
double worst_error(Op op, double (*exact)(double), CpuIsa isa) {
  constexpr std::uint32_t kCount = 1 << 20;
  std::vector<float> inputs(kCount);
  std::vector<float> outputs(kCount);
  for (std::uint32_t i = 0; i < kCount; ++i) inputs[i] = std::bit_cast<float>(i * 4096 + (i * 2654435761U >> 20));
  const Kernel kernel =
      parse_kernel(concat("i0 < ", kCount, "\nx: f32 = load b0[i0]\ny: f32 = ", op, " x\nwrite f32 b1[i0] = y"));
  EXPECT_EQ(BuiltKernel(kernel, isa).run({inputs.data(), outputs.data()}), CpuStatus::Ok);
  double worst = 0;
  for (std::uint32_t i = 0; i < kCount; ++i) {
    const double wanted = exact(inputs[i]);
    if (std::isnan(wanted) != std::isnan(outputs[i]) || (inputs[i] == 0 && !same_bits(wanted, outputs[i])))
      return kInfinity;
    if (std::isnan(wanted) || (std::isinf(outputs[i]) && wanted > std::numeric_limits<float>::max())) continue;
    const double unit = std::ldexp(1, std::max(wanted == 0 ? -126 : std::ilogb(wanted), -126) - 23);
    worst = std::max(worst, std::abs(outputs[i] - wanted) / unit);
  }
  return worst;
}

TEST(CpuMath, InlineFunctionsAreAccurate) {
  for (const CpuIsa isa : runnable_isas()) {
    SCOPED_TRACE(to_string(isa));
    EXPECT_LT(worst_error(Op::Exp, std::exp, isa), 1.5);
    EXPECT_LT(worst_error(Op::Tanh, std::tanh, isa), 1.5);
    EXPECT_LT(worst_error(Op::Erf, std::erf, isa), 2.5);
  }
}

}  // namespace
}  // namespace flyback
