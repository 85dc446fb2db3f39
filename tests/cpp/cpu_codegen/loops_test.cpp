// Each schedule against the interpreter. Symbols come after the buffers, since both are numbered as parameters.
#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "harness.h"
#include "ir/parse.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// Gives each list of sizes to the symbols from `first` on.
std::vector<Symbols> from(int first, std::vector<Symbols> sizes) {
  for (Symbols& symbols : sizes) symbols.insert(symbols.begin(), first, 0);
  return sizes;
}

TEST(CpuPointwise, RunsWithNoAxes) {
  expect_as_interpreted(R"(
    x: f32 = load bf16 b0[0]
    y: f32 = mul x, x
    write f16 b1[0] = y)",
                        {"pointwise, scalar"});
}

TEST(CpuPointwise, BroadcastsAndWorksInPlaceAtAnyLength) {
  expect_as_interpreted(R"(
    s3 in [0, inf] hint 3
    s4 in [0, 100000] hint 100
    i0 < 2
    i1 < s3
    i2 < s4
    x: f32 = load b0[s3*s4*i0 + s4*i1 + i2]
    by_column: f32 = load b1[i2]
    by_row: f32 = load b2[i1]
    y: f32 = fma x, by_column, by_row
    write f32 b0[s3*s4*i0 + s4*i1 + i2] = y)",
                        {"pointwise, 8 lanes", from(3, {{3, 1}, {2, 7}, {1, 16}, {3, 64}, {2, 333}, {0, 5}, {5, 0}})});
}

TEST(CpuPointwise, JoinsAndPadsByGuardedLoads) {
  expect_as_interpreted(R"(
    i0 < 5
    i1 < 45
    a: f32 = load b0[16*i0 + i1] if i1 < 16
    b: f32 = load bf16 b1[13*i0 + i1 - 16] if i1 >= 16, i1 < 29
    c: f32 = load b2[32*i0 + 2*i1 - 90] if i1 >= 29, i0 >= 1
    d: f32 = load b2[i0] if i1 >= 43
    first: bool = test i1 < 16
    second: bool = test i1 < 29
    cd: f32 = add c, d
    rest: f32 = where second, b, cd
    y: f32 = where first, a, rest
    write f32 b3[45*i0 + i1] = y)",
                        {"pointwise, 8 lanes"});
}

TEST(CpuPointwise, KeepsItsLanesForSmallIndexValues) {
  expect_as_interpreted(R"(
    i0 < 19
    i1 < 19
    row: i64 = index i0
    column: i64 = index div(i1 - 7, 3) + mod(i1 - 9, 4) + min(i1, 5)
    step: i64 = sub column, row
    zero: i64 = constant 0
    seen: bool = le step, zero
    number: f32 = convert step
    x: f32 = load b0[18 - i1]
    y: f32 = where seen, x, number
    write f32 b1[38*i0 + 2*i1] = y
    write bool b2[19*i0 + i1] = seen)",
                        {"pointwise, 8 lanes"});
}

TEST(CpuPointwise, KeepsItsLanesForGuardsAndStridesOfUnboundedSizes) {
  expect_as_interpreted(R"(
    s3 in [1, inf] hint 9
    s4 in [1, inf] hint 9
    i0 < s3 + s4
    a: f32 = load b0[i0] if i0 < s3
    b: f32 = load b1[2*i0 - 2*s3] if i0 >= s3
    first: bool = test i0 < s3
    y: f32 = where first, a, b
    write f32 b2[s3 + s4 - 1 - i0] = y)",
                        {"pointwise, 8 lanes", from(3, {{1, 1}, {16, 5}, {21, 70}})});
}

TEST(CpuPointwise, HalvesItsLanesForLargeIndexValues) {
  expect_as_interpreted(R"(
    s2 in [1, inf] hint 9
    i0 < s2
    big: i64 = index 3000000000*i0 + 1
    x: f32 = load b0[3*i0] if i0 < s2 - 1
    write i64 b1[i0] = big
    write f32 b3[i0] = x)",
                        {"pointwise, 4 lanes", from(2, {{1}, {8}, {83}})});
}

TEST(CpuTransposed, TurnsLoadsAndWritesOfEachWidth) {
  expect_as_interpreted(R"(
    s6 in [1, 1000] hint 70
    s7 in [1, 1000] hint 300
    i0 < 2
    i1 < s6
    i2 < s7
    a: f32 = load b0[s6*s7*i0 + i1 + s6*i2]
    b: f32 = load bf16 b1[i1 + s6*i2]
    c: bool = load b2[i1 + s6*i2]
    d: f64 = load b3[s6*s7*i0 + i1 + s6*i2]
    y: f32 = where c, a, b
    write f32 b0[s6*s7*i0 + i1 + s6*i2] = y
    write f32 b4[s6*s7*i0 + s7*i1 + i2] = y
    write f64 b5[s6*s7*i0 + s7*i1 + i2] = d)",
                        {"transposed", from(6, {{3, 5}, {9, 259}, {67, 19}})});
}

TEST(CpuRows, KeepsSoftmaxExponentials) {
  expect_as_interpreted(R"(
    s1 in [1, inf] hint 100
    i0 < 3
    i1 < s1 reduced
    x: f32 = load b0[s1*i0 + i1]
    top: f32 = reduce max x
    shifted: f32 = sub x, top
    e: f32 = exp shifted
    total: f32 = reduce sum e
    y: f32 = quotient e, total
    write f32 b0[s1*i0 + i1] = y)",
                        {"rows, 3 passes, 1 kept", from(1, {{1}, {7}, {64}, {333}, {1100}}), 3e-7});
}

TEST(CpuShortRows, GiveEachLaneARowAndHandOverToLongRows) {
  expect_as_interpreted(R"(
    s3 in [0, inf] hint 100000
    s4 in [0, inf] hint 7
    i0 < s3
    i1 < s4 reduced
    x: f32 = load b0[s4*i0 + i1]
    gain: f32 = load bf16 b1[i1]
    scaled: f32 = mul x, gain
    top: f32 = reduce max scaled
    shifted: f32 = sub scaled, top
    e: f32 = exp shifted
    total: f32 = reduce sum e
    y: f32 = quotient e, total
    write f32 b0[s4*i0 + i1] = y
    write f32 b2[i0] = total)",
                        {"short rows, 3 passes, 1 kept, 8 lanes; for rows over 15: rows",
                         from(3, {{203, 7}, {64, 1}, {5, 3}, {71, 15}, {9, 16}, {3, 333}, {0, 7}, {70, 0}}), 1e-6});
}

TEST(CpuShortRows, FindPositionsUnderAnOuterAxis) {
  expect_as_interpreted(R"(
    i0 < 2
    i1 < 77
    i2 < 5 reduced
    x: f32 = load f16 b0[500*i0 + 6*i1 + i2]
    at: i64 = reduce argmax x at i2
    write i64 b1[77*i0 + i1] = at)",
                        {"short rows"});
}

TEST(CpuTransposed, TakesCostlyWorkOnVeryShortRows) {
  expect_as_interpreted(R"(
    i0 < 300
    i1 < 3
    x: f32 = load b0[3*i0 + i1]
    bias: f32 = load b1[i1]
    sum: f32 = add x, bias
    bent: f32 = erf sum
    y: f32 = tanh bent
    write f32 b0[3*i0 + i1] = y)",
                        {"transposed, 8 lanes", {{}}, 1e-6});
}

TEST(CpuRows, NormalisesOverSeveralAxes) {
  expect_as_interpreted(R"(
    i0 < 4
    i1 < 40 reduced
    i2 < 13 reduced
    x: f32 = load b0[13*i0 + 52*i1 + i2]
    scale: f32 = constant 0.001923
    sum: f32 = reduce sum x
    mean: f32 = mul sum, scale
    centred: f32 = sub x, mean
    bent: f32 = tanh centred
    square: f32 = mul bent, bent
    spread: f32 = reduce sum square
    inverse: f32 = rsqrt spread
    gain: f32 = load b1[i1]
    unit: f32 = mul bent, inverse
    y: f32 = mul unit, gain
    write f32 b2[13*i0 + 52*i1 + i2] = y
    write f32 b3[i0] = mean)",
                        {"rows, 3 passes", {{}}, 1e-6});
}

std::string extremes(const std::string& axes, const std::string& index, const std::string& position) {
  return axes + "\nx: f32 = load b0[" + index + "]\nlow: f32 = reduce min x\nhigh: f32 = reduce max x" +
         "\nat_low: i64 = reduce argmin x at " + position + "\nat_high: i64 = reduce argmax x at " + position + R"(
    write f32 b1[i0] = low
    write f32 b2[i0] = high
    write i64 b3[i0] = at_low
    write i64 b4[i0] = at_high)";
}

std::vector<double> mostly_ties() {
  std::vector<double> values{kNan, kInfinity, -kInfinity};
  for (int i = 0; i < 90; ++i) values.push_back(i % 3 + 1);
  return values;
}

TEST(CpuRows, LetsNanAndTheFirstTieWin) {
  const std::string text = extremes("i0 < 30\ni1 < 3 reduced\ni2 < 19 reduced", "57*i0 + 19*i1 + i2", "i1 + 3*i2");
  expect_as_interpreted(text, {.schedule = "rows, 8 lanes", .choices = {{0, mostly_ties()}}});
  expect_as_interpreted(text, {.schedule = "rows", .choices = {{0, {-kInfinity}}}});
}

TEST(CpuColumns, LetsNanAndTheFirstTieWin) {
  expect_as_interpreted(extremes("i0 < 70\ni1 < 40 reduced", "i0 + 70*i1", "i1"),
                        {.schedule = "column tiles", .choices = {{0, mostly_ties()}}});
}

TEST(CpuRows, FoldsIntegersAndValuesThatNeverChange) {
  expect_as_interpreted(R"(
    i0 < 3
    i1 < 75 reduced
    x: i32 = load i16 b0[75*i0 + i1]
    wide: i64 = convert x
    same: i32 = load b1[i0]
    product: i64 = reduce prod wide
    least: i32 = reduce min x
    most: i64 = reduce max wide
    repeated: i32 = reduce sum same
    write i64 b2[i0] = product
    write i32 b3[i0] = least
    write i64 b4[i0] = most
    write i32 b5[i0] = repeated)",
                        {.schedule = "rows, 4 lanes", .choices = {{0, {-3, -5, -7, -999}}}});
}

TEST(CpuRows, ChecksNothingInAnEmptyRow) {
  expect_as_interpreted(R"(
    s3 in [0, inf] hint 20
    i0 < 3
    i1 < s3 reduced
    x: f32 = load b0[s3*i0 + i1]
    y: f32 = load b1[div(i0*s3, s3)] if s3 >= 1
    z: f32 = mul x, y
    total: f32 = reduce sum z
    write f32 b2[i0] = total)",
                        {"rows", from(3, {{0}, {1}, {20}}), 1e-6});
}

TEST(CpuColumns, CarriesValuesBetweenPasses) {
  expect_as_interpreted(R"(
    s4 in [1, inf] hint 200
    s5 in [0, inf] hint 50
    i0 < 2
    i1 < s4
    i2 < s5 reduced
    x: f32 = load b0[s4*s5*i0 + i1 + s4*i2]
    weight: f32 = load b1[i2]
    sum: f32 = reduce sum x
    weights: f32 = reduce sum weight
    scale: f32 = constant 0.02
    both: f32 = add sum, weights
    mean: f32 = mul both, scale
    centred: f32 = sub x, mean
    top: f32 = reduce max centred
    y: f32 = sub centred, top
    write f32 b2[s4*s5*i0 + i1 + s4*i2] = y
    write f32 b3[s4*i0 + i1] = mean)",
                        {"column tiles, 3 passes", from(4, {{3, 0}, {1, 1}, {70, 67}, {1100, 2}}), 1e-6});
}

TEST(CpuColumns, PoolsSmallWindowsInRegisters) {
  expect_as_interpreted(R"(
    i0 < 4
    i1 < 21
    i2 < 3 reduced
    x: f32 = load b0[42*i0 + i1 + 21*i2 - 21] if 2*i0 + i2 >= 1
    top: f32 = reduce max x
    y: f32 = sub x, top
    total: f32 = reduce sum y
    write f32 b1[21*i0 + i1] = total)",
                        {"columns, 2 passes", {{}}, 1e-6});
}

TEST(CpuSums, StayAccurateAtAnyLength) {
  constexpr std::int64_t kLength = 1 << 22;
  for (const std::int64_t columns : {1, 4, 64}) {
    const std::int64_t rows = kLength / columns;
    const Kernel kernel = parse_kernel(concat("i0 < ", columns, "\ni1 < ", rows, " reduced\nx: f32 = load b0[i0 + ",
                                              columns, "*i1]\ny: f32 = reduce sum x\nwrite f32 b1[i0] = y"));
    std::vector<float> values(kLength, 0.1F);
    std::vector<float> sums(columns);
    const BuiltKernel built(kernel, host_isa());
    ASSERT_EQ(built.run({values.data(), sums.data()}), CpuStatus::Ok);
    EXPECT_NEAR(sums.back() / (static_cast<double>(rows) * 0.1F), 1, 4e-7) << built.emitted().schedule;

    values[columns * 100] = std::numeric_limits<float>::infinity();
    ASSERT_EQ(built.run({values.data(), sums.data()}), CpuStatus::Ok);
    EXPECT_EQ(sums.front(), kInfinity) << built.emitted().schedule;
  }
}

TEST(CpuScan, RunsInOrder) {
  expect_as_interpreted(R"(
    i0 < 5
    i1 < 300 reduced
    x: f32 = load b0[i0 + 5*i1]
    y: f32 = scan sum x
    write f32 b0[i0 + 5*i1] = y)",
                        {"rows, scalar"});
  expect_as_interpreted(R"(
    i0 < 5
    i1 < 1 reduced
    x: i64 = load b0[i0]
    y: i64 = scan max x
    write i64 b1[i0] = y)",
                        {"rows, scalar"});
  expect_as_interpreted(
      R"(
    i0 < 40
    i1 < 6 reduced
    x: f32 = load b0[6*i0 + i1]
    y: f32 = scan logsumexp x
    write f32 b1[6*i0 + i1] = y)",
      {.schedule = "rows, scalar", .tolerance = 1e-6, .choices = {{0, {-kInfinity, kInfinity, -200, 1, 2, 200}}}});
}

constexpr const char* kEmbedding = R"(
    i0 < 6
    i1 < 21
    id: i64 = load b0[i0]
    row: i64 = check_index id below 5
    x: f32 = load b1[21*row + i1]
    write f32 b2[21*i0 + i1] = x)";

constexpr const char* kGather = R"(
    i0 < 3
    i1 < 21
    id: i64 = load b0[21*i0 + i1]
    column: i64 = check_index id below 5 wraps
    x: f32 = load b1[5*i0 + column]
    write f32 b2[21*i0 + i1] = x)";

TEST(CpuChecks, PassGoodIndices) {
  expect_as_interpreted(kEmbedding, {.schedule = "pointwise, 8 lanes", .choices = {{0, {0, 1, 4}}}});
  expect_as_interpreted(kGather, {.schedule = "pointwise", .choices = {{0, {-5, -1, 0, 4}}}});
}

TEST(CpuChecks, StopAtBadIndices) {
  for (const double bad : {-6.0, 5.0, 4294967296.0}) {
    const Trial trial{.schedule = "pointwise", .choices = {{0, {1, bad}}}, .status = CpuStatus::IndexOutOfRange};
    expect_as_interpreted(kEmbedding, trial);
    expect_as_interpreted(kGather, trial);
  }
}

TEST(CpuChecks, IgnoreUnusedLanesAndFailedGuards) {
  const std::string text = R"(
    i0 < 21
    a: i32 = load b0[i0]
    b: i32 = load b1[i0] if i0 < 13
    safe: i32 = check_divisor b if i0 < 13
    inside: bool = test i0 < 13
    one: i32 = constant 1
    divisor: i32 = where inside, safe, one
    y: i32 = div a, divisor
    write i32 b2[i0] = y)";
  expect_as_interpreted(text, {.schedule = "pointwise", .choices = {{1, {-1, 3}}}});
  expect_as_interpreted(text, {.schedule = "pointwise", .choices = {{1, {0, 3}}}, .status = CpuStatus::DivisionByZero});
}

TEST(CpuChecks, StopAtABareDivisionByZero) {
  const std::string text = "i0 < 21\na: i64 = load b0[i0]\ny: i64 = rem a, a\nwrite i64 b1[i0] = y";
  expect_as_interpreted(text, {.schedule = "pointwise", .choices = {{0, {-1, 3}}}});
  expect_as_interpreted(text, {.schedule = "pointwise", .choices = {{0, {0, 3}}}, .status = CpuStatus::DivisionByZero});
}

TEST(CpuScatter, AddsRowsInOrder) {
  expect_as_interpreted(R"(
    i0 < 9
    i1 < 300
    id: i64 = load b0[i0]
    row: i64 = check_index id below 3
    x: f32 = load b1[300*i0 + i1]
    write f32 b2[300*row + i1] += x)",
                        {.schedule = "pointwise, in order", .choices = {{0, {0, 1, 2}}}});
}

TEST(CpuScatter, TakesLanesThatCollideInOrder) {
  expect_as_interpreted(R"(
    i0 < 4
    i1 < 23
    id: i64 = load b0[23*i0 + i1]
    column: i64 = check_index id below 3
    x: f32 = load b1[23*i0 + i1]
    write f32 b2[3*i0 + column] += x
    write f32 b3[3*i0 + column] = x
    write f32 b4[i0] += x
    write f32 b5[3*i0 + column] *= x
    write f32 b6[3*i0 + column] min= x
    write f32 b7[23*i0 + i1] max= x)",
                        {.schedule = "pointwise", .choices = {{0, {0, 1, 2}}}});
}

}  // namespace
}  // namespace flyback
