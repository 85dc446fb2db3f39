#include "toolchain/build.h"

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <csignal>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "scoped_variable.h"
#include "support/error.h"
#include "support/files.h"
#include "support/log.h"
#include "toolchain/cache.h"
#include "toolchain/doctor.h"
#include "toolchain/host_compiler.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

BuildRequest kernel(const std::string& body, const std::string& preamble = "") {
  return {.device = Device::Cpu,
          .name = "trial",
          .source = concat(preamble, "\nextern \"C\" [[gnu::visibility(\"default\")]] int run(int x) { ", body, " }"),
          .headers = {}};
}

BuildResult build(const BuildRequest& request, const Target& target = {}) {
  return build_kernels({request}, target).at(0);
}

int run(const BuildResult& result, int argument = 0) {
  const TemporaryFolder folder;
  const fs::path path = folder.path() / "kernel.so";
  write_file(path, result.binary);
  void* handle = dlopen(path.c_str(), RTLD_NOW);
  if (handle == nullptr) throw Error(dlerror());
  const int value = reinterpret_cast<int (*)(int)>(dlsym(handle, "run"))(argument);
  dlclose(handle);
  return value;
}

class Build : public testing::Test {
 protected:
  // A compiler that runs `script` and then the real one.
  [[nodiscard]] fs::path wrapper(const std::string& script, const std::string& name = "wrapper") const {
    fs::path path = folder.path() / name;
    write_file(path, concat("#!/bin/sh\n", script, "\nexec ", real_compiler, " \"$@\"\n"));
    fs::permissions(path, fs::perms::owner_all);
    return path;
  }

  const std::string real_compiler = join(HostCompiler(CpuIsa::Portable).command(), " ");
  const TemporaryFolder folder;
  const ScopedVariable cache = ScopedVariable("FLYBACK_CACHE_DIR", folder.path() / "cache");
};

TEST_F(Build, BuildsEachKernelOnceAndAHitStartsNoProcess) {
  const ScopedVariable compiler("CXX", wrapper(R"(case "$*" in *-fuse-ld=*) exit 1;; esac; printf . >> "$0.calls")"));
  const std::vector requests = {kernel("return 1;"), kernel("return 2;"), kernel("return 1;")};
  for (const bool warm : {false, true}) {
    std::vector<int> values;
    for (const BuildResult& result : build_kernels(requests, {})) {
      EXPECT_EQ(result.from_cache, warm);
      values.push_back(run(result));
    }
    EXPECT_THAT(values, ElementsAre(1, 2, 1));
    EXPECT_EQ(read_file(folder.path() / "wrapper.calls"), "..");
  }
}

TEST_F(Build, KeyCoversHeadersTargetAndCompiler) {
  std::array headers = {Header{.name = "flyback/value.h", .text = "#define VALUE 1"}};
  BuildRequest request = kernel("return VALUE;", "#include \"flyback/value.h\"");
  request.headers = headers;
  const ScopedVariable compiler("CXX", wrapper(""));
  EXPECT_EQ(run(build(request)), 1);
  headers[0].text = "#define VALUE 2";
  EXPECT_EQ(run(build(request)), 2);
  EXPECT_EQ(build(request, {.isa = host_isa()}).from_cache, host_isa() == CpuIsa::Portable);
  static_cast<void>(wrapper("# a newer release"));
  EXPECT_FALSE(build(request).from_cache);
  request.name = "renamed";
  EXPECT_TRUE(build(request).from_cache);
}

TEST_F(Build, ArithmeticIsStrictWhateverCxxSays) {
  const ScopedVariable compiler("CXX", real_compiler + " -ffast-math -DEXTRA=8");
  const auto request = kernel(R"(
      const float nan = 0.0f / static_cast<float>(x - 2147483647);
      const float near_one = 1.0f + 1.0f / static_cast<float>(x >> 18);
      const float square = near_one * near_one;
      volatile float rounded = square;
      return (x + 1 < x) + 2 * (nan != nan) + 4 * (near_one * near_one - rounded == 0) + EXTRA;)");
  EXPECT_EQ(run(build(request, {.isa = host_isa()}), INT_MAX), 15);
}

TEST_F(Build, LinksMathButNotTheCppLibrary) {
  const auto result = build(kernel("return static_cast<int>(__builtin_exp(x));"));
  EXPECT_EQ(run(result, 3), 20);
  EXPECT_THAT(result.binary, Not(HasSubstr("libstdc++")));
  EXPECT_THAT(result.binary, Not(HasSubstr("libmvec")));
}

TEST_F(Build, LinksVectorMathWhereThereIsSome) {
  if (libmvec_level() == 0) GTEST_SKIP() << "no libmvec";
  const auto result = build(kernel("return FLYBACK_LIBMVEC + static_cast<int>(_ZGVbN4v_expf(V{} + float(x))[2]);",
                                   "using V [[gnu::vector_size(16)]] = float; extern \"C\" V _ZGVbN4v_expf(V);"));
  EXPECT_EQ(run(result, 3), libmvec_level() + 20);
  EXPECT_THAT(result.binary, HasSubstr("libmvec.so.1"));
}

#ifdef __x86_64__
TEST_F(Build, EnablesEachInstructionSet) {
  const auto avx2 = kernel("return __AVX2__ + __FMA__ + __F16C__ + __BMI2__;");
  const auto avx512 = kernel("return __AVX512F__ + __AVX512BW__ + __AVX512DQ__ + __AVX512VL__;");
  EXPECT_THROW(build(avx2, {.isa = CpuIsa::Portable}), ToolchainError);
  EXPECT_NO_THROW(build(avx2, {.isa = CpuIsa::Avx2}));
  EXPECT_THROW(build(avx512, {.isa = CpuIsa::Avx2}), ToolchainError);
  EXPECT_NO_THROW(build_kernels({avx2, avx512}, {.isa = CpuIsa::Avx512}));
}
#endif

TEST_F(Build, FailureCarriesTheCompilersMessage) {
  const std::vector requests = {kernel("return 1;"), kernel("return undeclared;")};
  EXPECT_THAT([&] { build_kernels(requests, {}); },
              ThrowsMessage<ToolchainError>(AllOf(HasSubstr("trial"), HasSubstr("undeclared"))));
  EXPECT_THAT([] { build(kernel("return undefined_function();", "int undefined_function();")); },
              ThrowsMessage<ToolchainError>(HasSubstr("undefined_function")));
  const ScopedVariable compiler("CXX", wrapper("exit 0"));
  EXPECT_THAT([] { build(kernel("return 1;")); }, ThrowsMessage<ToolchainError>(HasSubstr("wrote no output")));
}

TEST_F(Build, MissingCompilerNamesTheCure) {
  const auto attempt = [] { build(kernel("return 1;")); };
  const ScopedVariable wrong("CXX", "no-such-compiler -O1");
  EXPECT_THAT(attempt, ThrowsMessage<ToolchainError>(AllOf(HasSubstr("'no-such-compiler'"), HasSubstr("Install g++"))));
  const ScopedVariable unset("CXX", std::nullopt);
  const ScopedVariable path("PATH", folder.path());
  EXPECT_THAT(attempt, ThrowsMessage<ToolchainError>(AllOf(HasSubstr("PATH has no c++"), HasSubstr("Install g++"))));
  EXPECT_THAT(describe_toolchain(), Contains(AllOf(HasSubstr("host compiler: not usable"), HasSubstr("Install g++"))));
  EXPECT_TRUE(build_kernels({}, {}).empty());
}

TEST_F(Build, DoctorNamesTheCompiler) {
  EXPECT_THAT(describe_toolchain(), Contains(HasSubstr("host compiler: " + real_compiler)));
}

TEST_F(Build, PathsNeverMeetAShell) {
  const std::string name = "a b 'c' \"d\" $(exit 1) `e`;";
  const fs::path odd = folder.path() / (name + " folder");
  make_private_folders(odd);
  const ScopedVariable compiler("CXX", wrapper("", name));
  const ScopedVariable temporary("TMPDIR", odd);
  const ScopedVariable odd_cache("FLYBACK_CACHE_DIR", odd / name);
  EXPECT_EQ(run(build(kernel("return 7;"))), 7);
  EXPECT_TRUE(build(kernel("return 7;")).from_cache);
  EXPECT_EQ(std::distance(fs::directory_iterator(odd), {}), 1) << "scratch files were left";
}

TEST_F(Build, DamagedEntryIsBuiltAgain) {
  build(kernel("return 7;"));
  fs::resize_file(fs::directory_iterator(cache_folder() / "entries")->path(), 2000);
  const BuildResult result = build(kernel("return 7;"));
  EXPECT_FALSE(result.from_cache);
  EXPECT_EQ(run(result), 7);
  EXPECT_TRUE(build(kernel("return 7;")).from_cache);
}

TEST_F(Build, UnwritableCacheCostsOneWarning) {
  write_file(cache_folder(), "a file in the folder's place");
  std::vector<std::string> warnings;
  set_warning_handler([&, caller = std::this_thread::get_id()](const std::string& message) {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    warnings.push_back(message);
  });
  EXPECT_EQ(run(build_kernels({kernel("return 1;"), kernel("return 2;")}, {}).at(1)), 2);
  EXPECT_EQ(run(build(kernel("return 3;"))), 3);
  set_warning_handler(nullptr);
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr(cache_folder().string()), HasSubstr("FLYBACK_CACHE_DIR"))));
}

TEST_F(Build, KilledProcessDoesNotBreakTheNext) {
  const ScopedVariable temporary("TMPDIR", folder.path());
  const ScopedVariable compiler("CXX", wrapper(R"(if mkdir "$0.once" 2>/dev/null; then kill -9 $PPID; exit 1; fi)"));
  const pid_t child = fork();
  if (child == 0) _exit(run(build(kernel("return 7;"))));
  int status = 0;
  waitpid(child, &status, 0);
  ASSERT_TRUE(WIFSIGNALED(status));
  EXPECT_EQ(run(build(kernel("return 7;"))), 7);
}

TEST_F(Build, WorksAfterAFork) {
  build_kernels({kernel("return 1;"), kernel("return 2;")}, {});
  const pid_t child = fork();
  if (child == 0) _exit(run(build_kernels({kernel("return 3;"), kernel("return 4;")}, {}).at(1)));
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), 4);
}

TEST_F(Build, WorksWhenTheHostIgnoresItsChildren) {
  const auto handler = std::signal(SIGCHLD, SIG_IGN);
  EXPECT_EQ(run(build(kernel("return 7;"))), 7);
  EXPECT_THROW(build(kernel("return undeclared;")), ToolchainError);
  std::signal(SIGCHLD, handler);
}

TEST(Target, ReadsNamesAndExplainsBadOnes) {
  EXPECT_EQ(parse_target("cpu").isa, host_isa());
  EXPECT_EQ(parse_target("cpu-avx2").isa, CpuIsa::Avx2);
  EXPECT_EQ(parse_target("cpu-portable").compute_capability, 0);
  EXPECT_EQ(parse_target("sm_90a").compute_capability, 90);
  EXPECT_EQ(parse_target("sm_120").compute_capability, 120);
  EXPECT_THAT([] { parse_target("sm_75"); }, ThrowsMessage<InputError>(HasSubstr("unsupported GPU 'sm_75'")));
  for (const char* name : {"", "gpu", "cpu-sse", "sm_", "sm_-90", "sm_090", "sm_90x", "sm_99999999999"}) {
    EXPECT_THAT([&] { parse_target(name); }, ThrowsMessage<InputError>(HasSubstr("sm_80 or newer"))) << name;
  }
}

}  // namespace
}  // namespace flyback
