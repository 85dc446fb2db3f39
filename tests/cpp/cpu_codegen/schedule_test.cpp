#include <gtest/gtest.h>

#include "harness.h"
#include "ir/parse.h"
#include "schedule/cpu_schedule.h"
#include "support/error.h"

namespace flyback {
namespace {

CpuSchedule schedule_of(const std::string& text, CpuIsa isa = CpuIsa::Avx2) {
  const Kernel kernel = parse_kernel(text);
  return cpu_schedule(kernel, parameters_of(kernel), isa);
}

std::string unary(const std::string& op, std::int64_t length, const std::string& type = "f32") {
  return concat("i0 < ", length, "\nx: ", type, " = load b0[i0]\ny: ", type, " = ", op, " x\nwrite ", type,
                " b1[i0] = y");
}

std::string softmax(std::int64_t length) {
  return concat("i0 < 512\ni1 < ", length, " reduced\nx: f32 = load b0[", length, R"(*i0 + i1]
    top: f32 = reduce max x
    shifted: f32 = sub x, top
    e: f32 = exp shifted
    total: f32 = reduce sum e
    y: f32 = div e, total
    write f32 b1[)",
                length, "*i0 + i1] = y");
}

std::int64_t threads_worth_using(const CpuSchedule& schedule) {
  return ceil_div(schedule.work, schedule.grain).constant();
}

TEST(CpuSchedule, FillsOneRegister) {
  EXPECT_EQ(schedule_of(unary("neg", 100), CpuIsa::Portable).lanes, 4);
  EXPECT_EQ(schedule_of(unary("neg", 100), CpuIsa::Avx2).lanes, 8);
  EXPECT_EQ(schedule_of(unary("neg", 100), CpuIsa::Avx512).lanes, 16);
  EXPECT_EQ(schedule_of(unary("neg", 100, "f64"), CpuIsa::Avx512).lanes, 8);
}

TEST(CpuSchedule, SharesOutWorkByItsCost) {
  EXPECT_EQ(threads_worth_using(schedule_of(unary("neg", 30000))), 1);
  EXPECT_GT(threads_worth_using(schedule_of(unary("erf", 30000))), 1);
  EXPECT_EQ(threads_worth_using(schedule_of(unary("neg", 1 << 20))), 32);
}

TEST(CpuSchedule, KeepsCostlyValuesOnlyWhileTheyFitTheCache) {
  const CpuSchedule small = schedule_of(softmax(1001));
  EXPECT_EQ(small.passes.at(1).kept, std::vector{3});
  EXPECT_EQ(small.scratch_bytes, 4032);
  EXPECT_EQ(schedule_of(softmax(4000000)).scratch_bytes, 0);
}

TEST(CpuSchedule, PrefetchesWhileItComputes) {
  const CpuSchedule schedule = schedule_of(softmax(4096));
  EXPECT_TRUE(schedule.passes.at(0).prefetches.empty());
  ASSERT_EQ(schedule.passes.at(1).prefetches.size(), 2);
  EXPECT_EQ(to_string(schedule.passes[1].prefetches[0].index), "4096*i0 + i1 + 4096");
  EXPECT_TRUE(schedule_of(softmax(16)).passes.at(1).prefetches.empty());
}

TEST(CpuSchedule, PrefetchesRowsThatOnlyMaskedLoadsRead) {
  const auto columns = [](std::int64_t width) {
    return schedule_of(concat("i0 < ", width, "\ni1 < 100000 reduced\nx: f32 = load b0[i0 + ", width,
                              "*i1]\ny: f32 = reduce sum x\nwrite f32 b1[i0] = y"));
  };
  ASSERT_EQ(columns(4).tail_prefetches.size(), 1);
  EXPECT_EQ(to_string(columns(4).tail_prefetches[0].index), "i0 + 4*i1 + 512");
  EXPECT_TRUE(columns(50).tail_prefetches.empty());
}

TEST(CpuSchedule, OffersCandidatesThatDepartFromTheCostModel) {
  const auto candidate = [](std::int64_t length, int number) {
    const Kernel kernel = parse_kernel(softmax(length));
    return cpu_schedule(kernel, parameters_of(kernel), CpuIsa::Avx512, number);
  };
  EXPECT_EQ(candidate(7, 0).loops, CpuLoops::ShortRows);
  EXPECT_EQ(candidate(7, 1).loops, CpuLoops::Rows);
  EXPECT_EQ(candidate(50, 0).loops, CpuLoops::Rows);
  EXPECT_EQ(candidate(50, 1).loops, CpuLoops::ShortRows);
  EXPECT_TRUE(candidate(4096, 2).passes.at(1).prefetches.empty());
  EXPECT_TRUE(candidate(4096, 3).kept_values.empty());
  EXPECT_EQ(candidate(4096, kCandidates - 1).lanes, 8);
}

TEST(CpuSchedule, SharesOutAScatterOnlyWhereItCannotCollide) {
  const auto scatter = [](const std::string& place) {
    return schedule_of(R"(
      i0 < 50
      i1 < 640
      id: i64 = load b0[640*i0 + i1]
      k: i64 = check_index id below 10
      x: f32 = load b1[640*i0 + i1]
      write f32 b2[)" + place +
                       "] += x");
  };
  EXPECT_EQ(scatter("10*i0 + k").work, 50);
  EXPECT_EQ(scatter("640*k + i1").work, 10);
  EXPECT_EQ(scatter("9*i0 + k").work, 1);
  EXPECT_EQ(scatter("k").work, 1);
}

TEST(CpuSource, IsRepeatableAndHasATailOnlyWhereNeeded) {
  const auto source = [](std::int64_t length) {
    const Kernel kernel = parse_kernel(unary("neg", length));
    return emit_cpu(kernel, parameters_of(kernel), "kernel", {.isa = CpuIsa::Avx2}).source;
  };
  EXPECT_EQ(source(1001), source(1001));
  EXPECT_NE(source(1001).find("first_lanes"), std::string::npos);
  EXPECT_EQ(source(1000).find("first_lanes"), std::string::npos);
  EXPECT_EQ(source(1000).find("math.h"), std::string::npos);
}

TEST(CpuSource, RefusesAParameterOfAnotherType) {
  const Kernel kernel = parse_kernel(unary("neg", 8));
  Specialisation parameters = parameters_of(kernel);
  parameters[0].dtype = DType::Float16;
  EXPECT_THROW(emit_cpu(kernel, parameters, "kernel", {}), InternalError);
}

}  // namespace
}  // namespace flyback
