#include "ir/draw.h"

#include <gtest/gtest.h>

#include <vector>

#include "ir/interpret.h"
#include "ir/parse.h"
#include "support/error.h"

namespace flyback {
namespace {

using Longs = std::vector<std::int64_t>;

constexpr std::string_view kSymbols = "s0 in [-inf, inf] hint 0\ns1 in [-inf, inf] hint 0\n";

// The symbols are the seed and the offset.
template <class Element>
std::vector<Element> drawn(const std::string& draw, const char* position, int count, const Longs& symbols = {7, 8}) {
  const char* type = std::is_integral_v<Element> ? "i64" : "f32";
  const std::string text = concat("kernel cuda\n", kSymbols, "i0 < ", count, "\nv0: ", type, " = random ", draw, " at ",
                                  position, "\nwrite ", type, " b0[i0] = v0\n");
  const Kernel kernel = parse_kernel(text);
  EXPECT_EQ(to_string(kernel), text);
  std::vector<Element> values(count);
  interpret(kernel, {std::as_writable_bytes(std::span(values))}, symbols);
  return values;
}

// The first known answer that Random123 publishes for Philox4x32-10: a key and a counter of zeros.
TEST(Draw, GivesPhiloxsPublishedWords) {
  EXPECT_EQ(drawn<std::int64_t>("integer below 9223372036854775807 seed s0 offset s1", "i0", 2, {0, 0}),
            (Longs{0x6627e8d5e169c58d, 0xbc57ac4c9b00dbd8 % 0x7fffffffffffffff}));
}

TEST(Draw, DealsWordsAsEagersThreadsTakeThem) {
  const std::string state = " seed s0 offset s1";
  // With one thread, the positions are its words in order.
  const std::vector<float> own = drawn<float>("uniform" + state, "i0", 16);
  const auto first_thread = [&](const std::string& width, const std::string& rest, const char* position, int count) {
    return drawn<float>(concat("uniform", width, state, " threads 3", rest), position, count);
  };
  EXPECT_EQ(first_thread("", "", "3*i0", 16), own);
  EXPECT_EQ(first_thread(" widest 4", "", "i0 + 12", 4), std::vector(own.begin() + 4, own.begin() + 8));
  EXPECT_EQ(first_thread(" widest 8", "", "i0 + 24", 8), std::vector(own.begin() + 8, own.end()));
  EXPECT_EQ(first_thread(" widest 8", " count 6", "i0 + 6", 2), std::vector(own.begin() + 4, own.begin() + 6));
  EXPECT_NE(first_thread("", "", "3*i0 + 1", 16), own);
  EXPECT_EQ(drawn<float>("uniform" + state + " skipped 8", "i0", 8), std::vector(own.begin() + 8, own.end()));
}

TEST(Draw, AGraphDrawsWhatAKernelDoes) {
  const std::string text =
      "inputs ()\n%0: f32[6] cuda = random normal seed 7 offset 8 at i0\n"
      "%1: f32[6] cuda = store %0\noutputs (%1)\n";
  const Graph graph = parse_graph(text);
  EXPECT_EQ(to_string(graph), text);
  const std::vector<float> expected = drawn<float>("normal seed s0 offset s1", "i0", 6);
  const GraphResult result = interpret(graph, {});
  EXPECT_EQ(std::get<TensorValue>(result.outputs[0]).elements, std::vector<Scalar>(expected.begin(), expected.end()));
}

TEST(Draw, TheVerifierRefusesWhatNoKernelCanDraw) {
  for (const char* text :
       {"v0: f32 = random uniform at 0", "kernel cuda\nv0: i64 = random uniform at 0",
        "kernel cuda\nv0: i64 = random integer at 0", "kernel cuda\nv0: f32 = random normal widest 4 at 0"}) {
    EXPECT_THROW(verify(parse_kernel(text)), InternalError) << text;
  }
}

}  // namespace
}  // namespace flyback
