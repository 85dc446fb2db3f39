// check_passes compares the values after every pass; each test adds what the passes should have decided.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "harness.h"
#include "ir/builder.h"
#include "ir/parse.h"
#include "schedule/join_kernels.h"
#include "support/text.h"

namespace flyback {
namespace {

using testing::Contains;
using testing::HasSubstr;

TEST(Stages, CheapValuesAreComputedInEachUser) {
  const Scheduled s = check_passes(R"(
    %x: f32[3, 3] = input
    %n: f32[3, 3] = neg %x
    %t: f32[3, 3] = view %n at [i1, i0]
    %a: f32[3, 3] = add %n, %t
    %o: f32[3, 3] = store %a
    outputs (%o))");
  EXPECT_EQ(s.staged_tasks, 1);
}

TEST(Stages, AViewIsReadOnlyWhereItsSelectTakesIt) {
  const Scheduled s = check_passes(R"(
    s0 in [0, inf] hint 4
    %x: f32[s0] = input
    %y: f32[2] = input
    %a: f32[s0 + 2] = view %x at [i0]
    %b: f32[s0 + 2] = view %y at [max(i0 - s0, 0)]
    %c: f32[s0 + 2] = select %a, %b if i0 < s0
    %o: f32[s0 + 2] = store %c
    outputs (%o))",
                                   {{4}, {1}, {0}});
  EXPECT_EQ(s.kernels(), 1);
}

TEST(Stages, AScanKeepsOneAxisThroughAReshape) {
  const Scheduled s = check_passes(R"(
    %x: f32[3, 5] = input
    %f: f32[15] = view %x at [mod(i0, 3), div(i0, 3)]
    %s: f32[15] = scan sum %f over [0]
    %o: f32[15] = store %s
    outputs (%o))");
  EXPECT_EQ(s.kernels(), 1);
}

TEST(Stages, AnEmptyReductionChecksNothing) {
  check_passes(R"(
    s0 in [0, inf] hint 4
    %x: i64[s0] = input
    %n: i64[s0] = index s0
    %z: i64[s0] = constant 0
    %k: i64[s0] = check_index %z below s0
    %g: i64[s0] = view %x, %k at [v1]
    %r: i64[s0] = rem %g, %n
    %s: i64[1] = reduce sum %r over [0]
    %o: i64[1] = store %s
    outputs (%o))",
               {{4}, {0}});
}

TEST(Stages, IndicesStaySmallThroughAChainOfReshapes) {
  GraphBuilder b;
  Graph graph;
  NodeId x = b.input({DType::Float32, Device::Cpu, {{210}, {1}, 0}});
  graph.inputs = {{Binding::Kind::Tensor, x, 0}};
  for (int step = 0; step < 18; ++step) {
    const int rows = std::array{6, 10, 14}[step % 3];
    x = b.reshape(b.permute(b.reshape(x, {rows, 210 / rows}), std::array{1, 0}), {210});
  }
  x = b.store(x, {1});
  graph.outputs = {TensorRef{x, b[x].layout()}};
  graph.nodes = std::move(b).finish();
  EXPECT_LT(to_string(check_passes(graph).program).size(), 20000);
}

TEST(Stages, SelectsOfOneValueDoNotDoubleTheWork) {
  std::string graph = "%v0: f32[2, 64] = input\n";
  for (int k = 1; k <= 60; ++k)
    graph += concat("%v", k, ": f32[2, 64] = select %v", k - 1, ", %v", k - 1, " if i1 < ", k, "\n");
  EXPECT_GT(check_passes(graph + "%o: f32[2, 64] = store %v60\noutputs (%o)").staged_tasks, 1);
}

TEST(Stages, TheGpuReadsOnlyWholeScalarsOfTheCpu) {
  const Scheduled s = check_passes(R"(
    %x: f32[5] cuda = input
    %c: f32[4] = input
    %a: f32[] = view %c at [1]
    %b: f32[] = view %c at [3]
    %p: f32[5] cuda = view %a at []
    %q: f32[5] cuda = view %b at []
    %m: f32[5] cuda = mul %x, %p
    %s: f32[5] cuda = add %m, %q
    %o: f32[5] cuda = store %s
    outputs (%o))");
  const Kernel& kernel = *s.program.tasks.back().kernel();
  ASSERT_EQ(kernel.device, Device::Cuda);
  for (const Instr& instr : kernel.body) {
    if (instr.kind != InstrKind::Load || s.program.buffers[instr.buffer].device != Device::Cpu) continue;
    EXPECT_TRUE(s.program.buffers[instr.buffer].layout.sizes.empty());
  }
}

TEST(Stages, InputsThatSwapSeeEachOthersOldValues) {
  check_passes(R"(
    %x: f32[6] = input
    %y: f32[6] = input
    %u = update %x, %y
    %v = update %y, %x
    outputs ())");
}

constexpr const char* kCacheWrite = R"(
    %cache: f32[8, 4] = input
    %rows: f32[1, 4] = input
    %at: i64[1, 4] = input
    %k: i64[1, 4] = check_index %at below 8
    %new: f32[8, 4] = scatter %cache, %rows, %k at [v2, i1]
    %u = update %cache, %new
)";

TEST(ElideCopies, AScatterIntoAnUpdatedInputWritesOnlyItsElements) {
  const Scheduled s = check_passes(concat(kCacheWrite, "outputs ()"));
  ASSERT_EQ(s.kernels(), 1);
  EXPECT_EQ(s.program.tasks[0].kernel()->points(false), 4);
  EXPECT_EQ(s.steps<Allocate>(), 0);
}

TEST(ElideCopies, ALaterReaderOfTheOldValuesKeepsTheCopy) {
  const Scheduled s = check_passes(concat(kCacheWrite, R"(
    %d: f32[8, 4] = sub %new, %cache
    %o: f32[8, 4] = store %d
    outputs (%o))"));
  EXPECT_EQ(s.kernels(), 3) << "a copy out, the scatter, and a copy back that joins the subtraction";
}

std::string reduction(const std::string& kind, const std::string& sizes, const std::string& result, int dim) {
  return concat("%x: f32", sizes, " cuda = input\n%r: ", result, " cuda = reduce ", kind, " %x over [", dim,
                "]\n%o: ", result, " cuda = store %r\noutputs (%o)");
}

TEST(SplitReductions, OnlyLongOnesWithFewResultsAreSplit) {
  EXPECT_EQ(check_passes(reduction("sum", "[4, 1000]", "f32[4, 1]", 1)).kernels(), 1);
  EXPECT_EQ(check_passes(reduction("sum", "[70001]", "f32[1]", 0)).kernels(), 2);
}

TEST(SplitReductions, ATieGoesToTheFirstPositionAtEveryLength) {
  const std::string graph = "s0 in [1, inf] hint 100000\n" + reduction("argmin", "[s0]", "i64[1]", 0);
  EXPECT_EQ(check_passes(graph, {{1}, {65}, {4099}}).kernels(), 2);
}

TEST(SplitReductions, ColumnsAreRightAtEveryLength) {
  const std::string graph = "s0 in [0, inf] hint 100000\n" + reduction("sum", "[s0, 8]", "f32[1, 8]", 0);
  EXPECT_EQ(check_passes(graph, {{0}, {1}, {1500}}).kernels(), 2);
  const std::string odd = "s0 in [0, inf] hint 100000\n" + reduction("max", "[s0, 7]", "f32[1, 7]", 0);
  EXPECT_EQ(check_passes(odd, {{1}, {1057}}).kernels(), 2);
}

std::string centred(const std::string& at) {
  return concat(R"(
    s0 in [0, inf] hint 5
    %x: f32[s0, s0] = input
    %s: f32[s0, 1] = reduce sum %x over [1]
    %b: f32[s0, s0] = view %s at )",
                at, R"(
    %d: f32[s0, s0] = sub %x, %b
    %u = update %x, %d
    outputs ())");
}

TEST(Fusion, ARowsReductionJoinsItsUserAndTheUpdate) {
  const Scheduled s = check_passes(centred("[i0, 0]"), {{5}, {1}, {0}});
  EXPECT_EQ(s.kernels(), 1);
  EXPECT_EQ(s.steps<Allocate>(), 0);
}

TEST(Fusion, AUserOfOtherRowsStaysApart) {
  const Scheduled s = check_passes(centred("[s0 - 1 - i0, 0]"), {{5}});
  EXPECT_EQ(s.kernels(), 2);
  EXPECT_THAT(s.refusals(), Contains(HasSubstr("other threads")));
}

TEST(Fusion, AnInputIsNotTransposedInPlace) {
  const Scheduled s = check_passes(R"(
    %x: f32[4, 4] = input
    %t: f32[4, 4] = view %x at [i1, i0]
    %u = update %x, %t
    outputs ())");
  EXPECT_EQ(s.kernels(), 2);
}

TEST(Fusion, AHostCallBetweenTwoKernelsKeepsThemApart) {
  const Scheduled s = check_passes(R"(
    %x: f32[4] = input
    %n: f32[4] = abs %x
    %a: f32[4] = store %n
    %c = call "negate" (%a) -> (%r)
    %r: f32[4] = result %c
    %m: f32[4] = mul %n, %r
    %o: f32[4] = store %m
    outputs (%o))");
  EXPECT_EQ(s.kernels(), 2);
  EXPECT_THAT(s.refusals(), Contains(HasSubstr("between")));
}

TEST(Fusion, AnInputIsNotWrittenWhileItsAliasIsRead) {
  const Scheduled s = check_passes(R"(
    %x: f32[4] = input
    %c = call "alias" (%x) -> (%r)
    %r: f32[4] = result %c, %x
    %d = call "alias" (%r) -> (%q)
    %q: f32[4] = result %d, %r
    %f: f32[4] = view %q at [3 - i0]
    %u = update %x, %f
    outputs ())");
  EXPECT_EQ(s.kernels(), 2);
}

std::string refusal(std::string_view first, std::string_view second) {
  const auto joint = join_kernels(parse_kernel(first), parse_kernel(second));
  return std::holds_alternative<Refusal>(joint) ? std::string(std::get<Refusal>(joint).reason) : "";
}

TEST(JoinKernels, EachRefusalNamesItsCause) {
  const char* first = "i0 < 6\nv0: f32 = load b0[i0]\nwrite f32 b1[i0] = v0";
  EXPECT_EQ(refusal(first, "i0 < 2\ni1 < 3\nv0: f32 = load b1[3*i0 + i1]\nwrite f32 b2[i0 + 2*i1] = v0"), "");
  EXPECT_THAT(refusal(first, "kernel cuda\ni0 < 6\nv0: f32 = load b1[i0]\nwrite f32 b2[i0] = v0"),
              HasSubstr("devices"));
  EXPECT_THAT(refusal(first, "i0 < 6\nv0: f32 = load b1[i0]\nwrite f32 b2[0] += v0"), HasSubstr("scatter"));
  EXPECT_THAT(refusal(first, "i0 < 6\nv0: f32 = load b0[i0]\nwrite f32 b1[i0] = v0"), HasSubstr("both write"));
  EXPECT_THAT(refusal(first, "i0 < 4\nv0: f32 = load b1[i0]\nwrite f32 b2[i0] = v0"), HasSubstr("line up"));
  EXPECT_THAT(refusal("i0 < 6\nv0: f32 = load b0[5 - i0]\nwrite f32 b1[i0] = v0",
                      "i0 < 6\nv0: f32 = load b1[i0]\nwrite f32 b0[i0] = v0"),
              HasSubstr("overwrite"));
}

TEST(JoinKernels, AValueThatIsHandedOverIsRoundedAsInMemory) {
  const auto joint = join_kernels(parse_kernel("i0 < 6\nv0: f32 = load b0[i0]\nwrite bf16 b1[i0] = v0"),
                                  parse_kernel("i0 < 6\nv0: f32 = load bf16 b1[i0]\nwrite f32 b2[i0] = v0"));
  const auto& kernel = std::get<Kernel>(joint);
  EXPECT_EQ(kernel.body[kernel.writes[1].value].kind, InstrKind::Round);
}

// A host call's result %r, which the last kernel reads at `at`.
std::string after_call(const std::string& kind, const std::string& at, const std::string& outputs = "%o") {
  return concat(R"(
    %x: f32[4] = input
    %c = call "negate" (%x) -> (%r) )",
                kind, R"(
    %r: f32[4] = result %c
    %v: f32[4] = view %r at )",
                at, R"(
    %a: f32[4] = abs %v
    %o: f32[4] = store %a
    outputs ()",
                outputs, ")");
}

TEST(Memory, AKernelWritesOverWhatItAloneStillReads) {
  EXPECT_EQ(check_passes(after_call("library", "[i0]")).steps<Reuse>(), 1);
  EXPECT_EQ(check_passes(after_call("library", "[3 - i0]")).steps<Reuse>(), 0);
  EXPECT_EQ(check_passes(after_call("library", "[i0]", "%o, %r")).steps<Reuse>(), 0);
  EXPECT_EQ(check_passes(after_call("", "[i0]")).steps<Reuse>(), 0) << "a fallback may keep its result";
}

TEST(Memory, AChainTakesTurnsBetweenTwoBuffers) {
  std::string graph = "%s0: f32[4] = input\n";
  for (int k = 1; k <= 6; ++k) {
    graph +=
        concat("%v", k, ": f32[4] = view %s", k - 1, " at [3 - i0]\n%s", k, ": f32[4] = scan max %v", k, " over [0]\n");
  }
  const Scheduled s = check_passes(graph + "%o: f32[4] = store %s6\noutputs (%o)");
  EXPECT_EQ(s.steps<Allocate>(), 2);
  EXPECT_EQ(s.steps<Reuse>(), 4);
}

}  // namespace
}  // namespace flyback
