#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <vector>

#include "needs_nvrtc.h"
#include "scoped_variable.h"
#include "support/error.h"
#include "toolchain/build.h"
#include "toolchain/cuda_compiler.h"
#include "toolchain/doctor.h"
#include "toolchain/nvrtc_api.h"
#include "toolchain/nvrtc_process.h"

namespace flyback {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

constexpr Target kHopper = {.compute_capability = 90};

BuildRequest kernel(const std::string& body, const std::string& preamble = "") {
  return {.device = Device::Cuda,
          .name = "trial",
          .source = concat(preamble, "\nextern \"C\" __global__ void run(int* x) { ", body, " }"),
          .headers = {}};
}

class Nvrtc : public NeedsNvrtc {};

TEST_F(Nvrtc, BuildsAndCachesACubinForEachGpuWithNoHostCompiler) {
  const ScopedVariable compiler("CXX", "no-such-compiler");
  const std::array headers = {Header{.name = "flyback/value.h", .text = "#define VALUE 1"}};
  std::vector requests = {kernel("*x = VALUE;", "#include \"flyback/value.h\""), kernel("*x = 2;")};
  requests[0].headers = headers;
  for (const bool warm : {false, true}) {
    for (const int capability : {80, 90}) {
      for (const BuildResult& result : build_kernels(requests, {.compute_capability = capability})) {
        EXPECT_THAT(result.binary, AllOf(StartsWith("\177ELF"), HasSubstr(concat("sm_", capability))));
        EXPECT_EQ(result.from_cache, warm);
      }
    }
  }
}

TEST_F(Nvrtc, AProcessOfItsOwnBuildsTheSameCode) {
  set_nvrtc_program(NVRTC_PROGRAM);
  const std::array headers = {Header{"flyback/value.h", "#define VALUE 1"}, Header{"flyback/empty.h", ""}};
  BuildRequest request = kernel("*x = VALUE;", "#include \"flyback/value.h\"");
  request.headers = headers;
  for (const bool as_ptx : {false, true}) {
    request.as_ptx = as_ptx;
    EXPECT_EQ(build_in_own_process(request, nvrtc_api().path, 90), CudaCompiler(nvrtc_api(), 90).compile(request));
  }
}

TEST_F(Nvrtc, WhatAProcessFailsToBuildIsBuiltHere) {
  const CudaCompiler compiler(nvrtc_api(), 90);
  for (const char* program : {"/no/such/program", "/bin/false", "/bin/true"}) {
    set_nvrtc_program(program);
    EXPECT_THAT(compiler.compile_among_many(kernel("*x = 1;")), StartsWith("\177ELF"));
  }
  set_nvrtc_program(NVRTC_PROGRAM);
  EXPECT_THAT([&] { return compiler.compile_among_many(kernel("*x = missing;")); },
              ThrowsMessage<ToolchainError>(HasSubstr("\"missing\" is undefined")));
}

TEST_F(Nvrtc, HopperHasItsOwnInstructions) {
  const auto request = kernel(R"(asm volatile("wgmma.fence.sync.aligned;");)");
  EXPECT_THAT(build_kernels({request}, kHopper).at(0).binary, HasSubstr("sm_90a"));
}

TEST_F(Nvrtc, DeviceAssertionsAreKept) {
  const auto request = kernel(R"(if (*x < 0) __assertfail("out of range", "kernel", 0, "run", 1);)");
  EXPECT_THAT(build_kernels({request}, kHopper).at(0).binary,
              AllOf(HasSubstr("__assertfail"), HasSubstr("out of range")));
}

TEST_F(Nvrtc, FailureCarriesTheLog) {
  EXPECT_THAT([] { build_kernels({kernel("*x = undeclared;")}, kHopper); },
              ThrowsMessage<ToolchainError>(AllOf(HasSubstr("trial"), HasSubstr("undeclared"))));
}

TEST_F(Nvrtc, UnknownGpuNamesTheCure) {
  EXPECT_THAT([] { build_kernels({kernel("")}, {.compute_capability = 999}); },
              ThrowsMessage<ToolchainError>(AllOf(HasSubstr("sm_999"), HasSubstr("sm_90"), HasSubstr("Install"))));
}

TEST_F(Nvrtc, DoctorNamesTheLibrary) {
  EXPECT_THAT(describe_toolchain(), testing::Contains(StartsWith("NVRTC: " + nvrtc_api().path.string())));
}

TEST(MissingNvrtc, NamesTheCure) {
  EXPECT_THAT([] { NvrtcApi::open({"libnvrtc.so.0"}); },
              ThrowsMessage<ToolchainError>(AllOf(HasSubstr("libnvrtc.so.0"), HasSubstr("pip install"))));
}

}  // namespace
}  // namespace flyback
