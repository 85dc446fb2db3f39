#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <filesystem>
#include <fstream>
#include <random>

#include "ir/parse.h"
#include "support/error.h"

namespace flyback {
namespace {

template <class Parse>
void expect_round_trip(Parse parse, const std::string& text) {
  const auto parsed = parse(text);
  verify(parsed);
  EXPECT_EQ(to_string(parsed), text);
}

TEST(Text, DocumentedExamplesRoundTrip) {
  std::ifstream page(std::filesystem::path(__FILE__).parent_path() / "../../../docs/ir.md");
  int examples = 0;
  for (std::string fence; std::getline(page, fence);) {
    if (!fence.starts_with("```")) continue;
    std::string text;
    for (std::string line; std::getline(page, line) && line != "```";) text += line + '\n';
    fence == "```graph" ? expect_round_trip(parse_graph, text) : expect_round_trip(parse_kernel, text);
    ++examples;
  }
  EXPECT_GE(examples, 3);
}

TEST(Text, EveryOtherNodeRoundTrips) {
  expect_round_trip(parse_graph, R"(symbols 3
s1 in [-inf, 9] hint -1
inputs (%0, s1)
%0: f32[4] = input strides [2]
%1: f16[4] = relax %0 @7
%2: i64[4] = cast %1
%3: i64[4] = check_index %2 below 4
%4: i64[4] = index %3 at s1 + 2*v0
%5: i64[4] = index -i0 + 3
%6: f32[4] = constant -inf
%7: f32[4] = undefined
%8: f32[4] = strided %0 at 2*i0
%9: f32[4] = select %6, %8 if i0 - 2 >= 0
%10: f32[4] = scatter %7, %9, %3 at [v2] accumulates min
%11: f32[4] = scan max %10 over [0]
%12: f32[4] = store %11
%13 = matmul %12[1, 1]:[1, 1]+3, %12[1, 4]:[4, 1] bias %12 -> %14
%14: f32[1, 4] = result %13
%15 = call "a\"b\\#\x0a\xff" () -> (_) library reads %0
%16 = update %0, %11
outputs (%14, none)
)");
}

TEST(Text, EveryOtherInstructionRoundTrips) {
  expect_round_trip(parse_kernel, R"(kernel cpu
i0 < 8 reduced
v0: i64 = index div(i0, 2)
v1: bool = test i0 - 3 >= 0
v2: i64 = check_index v0 below 5 wraps if i0 - 1 >= 0, -i0 + 6 >= 0
v3: i64 = check_divisor v0 if i0 - 2 >= 0
v4: f32 = convert v3
v5: f32 = round f16 v4
v6: f32 = constant 0.1
v7: f32 = where v1, v5, v6
v8: i64 = reduce argmin v7 at i0
write f32 b0[v2] += v7
write i64 b1[0] = v8
)");
}

TEST(Text, FloatsAreExact) {
  std::mt19937_64 random(1);
  Kernel kernel;
  const auto add = [&](double value, DType type) {
    Instr& instr = kernel.body.emplace_back();
    instr.type = type;
    instr.value = value;
  };
  add(-0.0, DType::Float32);
  add(7.038531e-26F, DType::Float32);
  add(5e-324, DType::Float64);
  for (int k = 0; k < 2000; ++k) {
    add(std::bit_cast<double>(random()), DType::Float64);
    add(std::bit_cast<float>(static_cast<std::uint32_t>(random())), DType::Float32);
  }
  const Kernel read = parse_kernel(to_string(kernel));
  for (std::size_t k = 0; k < kernel.body.size(); ++k) {
    EXPECT_TRUE(same_bits(read.body.at(k).value, kernel.body[k].value)) << k;
  }
}

TEST(Text, NamesAndDefaultsAreForHandWriting) {
  EXPECT_EQ(to_string(parse_graph("%x: f32[2] = input  # note\n\n %y: f32[2] = constant 1")),
            "inputs (%0)\n%0: f32[2] = input\n%1: f32[2] = constant 1.0\noutputs ()\n");
  const Expr i0 = Expr::axis(0, 9);
  EXPECT_EQ(parse_expr("-(i0 - 2)*3 + mod(i0, 4)", std::array{i0}), 6 - 3 * i0 + mod(i0, 4));
}

TEST(Text, MistakesGiveTheirLine) {
  const auto expect_error = [](auto parse, const std::string& line, const char* message) {
    EXPECT_THAT([&] { parse("# first\n" + line); }, testing::ThrowsMessage<InputError>(AllOf(
                                                        testing::StartsWith("line 2: "), testing::HasSubstr(message))));
  };
  expect_error(parse_graph, "%a: f32[s0] = input", "'s0' is not");
  expect_error(parse_graph, "%a: f33[] = input", "expected a type");
  expect_error(parse_graph, "%a: f32[] = frob", "unknown operation");
  expect_error(parse_graph, "%a: f32[] = neg %b", "%b is not defined");
  expect_error(parse_graph, "%a: u8[] = constant 256", "does not fit");
  expect_error(parse_graph, "%a: f32[] = input 3", "unexpected '3'");
  expect_error(parse_graph, "%a = call \"op", "closing quote");
  expect_error(parse_graph, "outputs " + std::string(5000, '('), "nested too deeply");
  expect_error(parse_kernel, "i1 < 4", "expected 'i0'");
  expect_error(parse_kernel, "i0 < 99999999999999999999", "out of range");
  expect_error(parse_kernel, "a: f32 = neg a", "not defined above");
}

}  // namespace
}  // namespace flyback
