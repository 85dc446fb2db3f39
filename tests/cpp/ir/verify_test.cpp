#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "ir/parse.h"
#include "support/error.h"

namespace flyback {
namespace {

struct Case {
  const char* text;
  const char* fault;
};

template <class Ir>
void expect_fault(const Ir& ir, const char* fault) {
  EXPECT_THAT([&] { verify(ir); }, testing::ThrowsMessage<InternalError>(testing::HasSubstr(fault))) << to_string(ir);
}

Graph graph_with(const std::string& lines) {
  return parse_graph(R"(
    s0 in [2, inf] hint 4
    s1 in [2, inf] hint 4
    %f: f32[4] = input
    %h: f16[4] = input
    %n: i64[4] = input
    %b: bool[4] = input
    %m: f32[4, 4] = input
    %g: f32[4] cuda = input
    %o: other[4] = input
    %k: i64[4] = check_index %n below 4
  )" + lines);
}

TEST(VerifyGraph, RejectsEachIllegalForm) {
  const std::vector<Case> cases{
      {"%x: f32[4] = neg %x", "node %8: an operand does not come before"},
      {"%u = update %f, %f\n%x: f32[4] = neg %u", "has no value"},
      {"%x: f32[-1] = undefined", "negative"},
      {"symbols 1\n%x: f32[s1] = undefined", "beyond the graph's count"},
      {"%x: f32[4] = store %f strides [1, 1]", "one stride for each"},
      {"%x: f32[4] = add %f", "number of operands"},
      {"%x: f32[5] = neg %f", "wrong shape"},
      {"%x: f32[4] = add %f, %h", "differ in type"},
      {"%x: i64[4] = exp %n", "domain"},
      {"%x: f32[4] = lt %f, %f", "result has the wrong type"},
      {"%x: f32[4] = where %f, %f, %f", "not bool"},
      {"%x: f32[4] = neg %g", "another device"},
      {"%x: f32[4] cuda = neg %f", "another device"},
      {"%x: f32[4] = cast %o", "only host calls"},
      {"%x: f16[4] = store %f", "operand has the wrong type"},
      {"%x: f64[4] = relax %f", "half precision"},
      {"%x: i32[4] = index i0", "wrong type"},
      {"%x: f32[4] = view %m at [i0]", "number of expressions"},
      {"%x: f32[4] = view %f, %n at [i0]", "not a check_index"},
      {"%x: f32[2] = view %f, %k at [v1]", "index operand has the wrong shape"},
      {"%x: i64[4] = strided %k at i0", "not in memory"},
      {"%x: f32[4] = select %f, %m if i0 < 1", "wrong shape"},
      {"%x: i64[4] = check_index %f below 4", "wrong type"},
      {"%x: bool[1] = reduce max %b over [0]", "takes numbers"},
      {"%x: f32[1] = reduce argmax %f over [0]", "wrong type"},
      {"%x: f32[1, 1] = reduce sum %m over [1, 0]", "ascending"},
      {"%x: f32[4] = reduce sum %m over [1]", "result has the wrong shape"},
      {"%x: i64[4] = scan argmin %f over [0]", "cannot be scanned"},
      {"%x: f32[4, 4] = scan sum %m over [0, 1]", "one dim"},
      {"%x: f16[4] = scatter %h, %h at [i0] accumulates", "accumulate"},
      {"%x: f32[4] = scatter %f, %f at [i0] accumulates argmax", "only sum, prod, min and max"},
      {"%x: f32[1] = reduce logsumexp %f over [0]", "only for a scan of floats"},
      {"%x = update %k, %n", "not an input"},
      {"%x = update %f, %h", "wrong type"},
      {"%x: f32[4] = result %f", "not a call"},
      {"%c = call \"f\" (%k) -> ()", "not in memory"},
      {"%c = call \"f\" (%f) -> () reads %h", "not among its operands"},
      {"%c = call \"f\" () -> (%f)", "does not name a result"},
      {"%c = call \"f\" () -> (%x)\n%d = call \"f\" () -> ()\n%x = result %d", "does not follow"},
      {"inputs (%n, %n)", "bound twice"},
      {"inputs (%f)", "nothing binds"},
      {"outputs (%k)", "outputs: a reference does not name a node in memory"},
      {"outputs (%o[2]:[1])", "not used whole"},
  };
  for (const auto& [text, fault] : cases) expect_fault(graph_with(text), fault);
}

TEST(VerifyGraph, RejectsIllegalProducts) {
  const std::vector<Case> cases{
      {"%m, %h -> %x", "differ in type"},
      {"%m, %g -> %x", "differ in device"},
      {"%m, %f -> %x", "ranks"},
      {"%m, %m[2, 4]:[4, 1] -> %x", "do not match"},
      {"%m[4, 0]:[1, 1], %m[0, 4]:[4, 1] -> %x", "contracted size"},
      {"%m, %m[4, 4]:[0, 1] -> %x", "neither row-major"},
      {"%m, %m -> %x[4, 4]:[1, 4]", "rows are not contiguous"},
      {"%m, %m bias %m[4]:[4] -> %x", "contiguous vector"},
      {"%m[1, 4, 4]:[0, 4, 1], %m[1, 4, 4]:[0, 4, 1] bias %f -> %x[1, 4, 4]:[0, 4, 1]", "batched"},
  };
  for (const auto& [text, fault] : cases) {
    expect_fault(graph_with(concat("%c = matmul ", text, "\n%x: f32[4, 4] = result %c")), fault);
  }
}

TEST(VerifyGraph, RejectsWhatTextCannotSay) {
  const auto with_index = [](const Expr& index) {
    Graph graph = graph_with("%x: f32[4] = view %f, %k at [0]");
    graph.nodes.back().index = {index};
    return graph;
  };
  expect_fault(with_index(Expr::axis(1, 4)), "beyond the rank");
  expect_fault(with_index(Expr::axis(0, 3)), "axis has the wrong extent");
  expect_fault(with_index(Expr::loaded(2, 4)), "names no operand");
  expect_fault(with_index(Expr::loaded(1, 3)), "loaded index has the wrong extent");
  Graph graph = graph_with("%x: f32[4] = constant 0");
  graph.nodes.back().value = 0.1;
  expect_fault(graph, "not one of its type");
  graph.nodes.back().sizes = {Expr::axis(0, 4)};
  expect_fault(graph, "mentions a coordinate");
}

TEST(VerifyGraph, AcceptsTwoSpellingsOfASizeAndCpuScalarsOnAGpu) {
  EXPECT_NO_THROW(verify(graph_with("%x: f32[s0] = input\n%y: f32[s1] = neg %x")));
  EXPECT_NO_THROW(verify(graph_with("%x: f32[] = input\n%y: f32[4] cuda = view %x at []")));
}

Kernel kernel_with(const std::string& lines) {
  return parse_kernel("i0 < 4\ni1 < 8 reduced\nf: f32 = load b0[8*i0 + i1]\nn: i64 = index i0\n" + lines);
}

TEST(VerifyKernel, RejectsEachIllegalForm) {
  const std::vector<Case> cases{
      {"kernel other", "neither the CPU"},
      {"i2 < i0", "axis i2: the extent is not a size"},
      {"x: f16 = convert f", "instruction v2: the type is not a compute type"},
      {"x: f32 = add f", "number of operands"},
      {"x: f32 = add f, n", "differ in type"},
      {"x: f32 = neg f if i0 < 2", "have guards"},
      {"x: i32 = index i0", "wrong type"},
      {"x: i32 = test i0 < 2", "wrong type"},
      {"x: f32 = load i8 b1[0]", "does not match"},
      {"x: f32 = load f16 b0[0]", "two storage types"},
      {"x: f32 = round i8 f", "narrower"},
      {"x: i64 = check_index f below 4", "not i64"},
      {"x: i64 = check_index n below i0", "not a size"},
      {"x: f32 = check_divisor f", "integer type"},
      {"kernel cuda\nx: i64 = check_divisor n", "only CPU"},
      {"x: f32 = reduce argmax f at i1", "wrong type"},
      {"i2 < 2 reduced\nx: f32 = scan sum f", "one reduced axis"},
      {"x: f32 = reduce sum f\ny: f32 = scan sum f", "shares its kernel"},
      {"x: f32 = scan sum f\ny: f32 = scan sum f", "shares its kernel"},
      {"write i32 b1[i0] = n", "write 0: the storage type"},
      {"write f16 b1[i1] += f", "accumulate"},
      {"write f32 b1[i0] = f", "depends on a reduced axis"},
      {"write i64 b1[0] = n", "one place twice"},
      {"write f32 b0[i0 + 4*i1] = f", "another index"},
      {"x: f32 = reduce sum f\ny: f32 = div f, x\nwrite f32 b0[8*i0 + i1] = f\nwrite f32 b1[8*i0 + i1] = y",
       "before the last pass"},
  };
  for (const auto& [text, fault] : cases) expect_fault(kernel_with(text), fault);
}

TEST(VerifyKernel, RejectsWhatTextCannotSay) {
  const auto with_index = [](const Expr& index) {
    Kernel kernel = kernel_with("k: i64 = check_index n below 4\nx: i64 = index 0");
    kernel.body.back().index = index;
    return kernel;
  };
  expect_fault(with_index(Expr::axis(2, 4)), "not one of the kernel's");
  expect_fault(with_index(Expr::axis(0, 5)), "axis has the wrong extent");
  expect_fault(with_index(Expr::loaded(1, 4)), "not a check_index");
  expect_fault(with_index(Expr::loaded(2, 5)), "loaded index has the wrong extent");
  expect_fault(with_index(Expr::loaded(3, 4)), "does not come before");
  Kernel kernel = kernel_with("x: f32 = constant 0");
  kernel.body.back().value = 0;
  expect_fault(kernel, "not one of its type");
  kernel.axes.resize(65);
  expect_fault(kernel, "more than 64");
}

}  // namespace
}  // namespace flyback
