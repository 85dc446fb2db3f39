#include "bundle/file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>

#include "bundle/crc32c.h"
#include "bundle/describe.h"
#include "bundle/description.h"
#include "sample.h"
#include "support/files.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;
using sample::bytes;
using testing::ElementsAre;
using testing::HasSubstr;

// Empty if nothing is thrown.
std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

std::string error_reading(const std::string& file) {
  return error_of([&] { BundleFile(bytes(file), "model"); });
}

Plan& entry(Bundle& bundle) { return bundle.variants[0].plans[2].plan; }

template <class Kind>
Kind& step(Bundle& bundle, int index) {
  return std::get<Kind>(entry(bundle).steps[index]);
}

class BundleFileTest : public testing::Test {
 protected:
  std::string written(const Bundle& bundle = sample::bundle()) {
    sample::write(path_, bundle);
    return *read_file(path_);
  }

  TemporaryFolder folder_;
  fs::path path_ = folder_.path() / "model.flyback";
};

TEST(Crc32c, GivesTheStandardCheckValueWholeOrInParts) {
  for (const auto checksum : {crc32c, portable_crc32c}) {
    EXPECT_EQ(checksum(bytes("123456789"), 0), 0xE3069283);
    EXPECT_EQ(checksum(bytes("23456789"), checksum(bytes("1"), 0)), 0xE3069283);
  }
}

TEST_F(BundleFileTest, ReadsWhatWasWritten) {
  const Bundle original = sample::bundle();
  const std::string first = written(original);
  const BundleFile file(path_);
  file.verify_weights();
  EXPECT_EQ(file.format_version(), 1);
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(std::ranges::equal(file.contents(i), bytes(sample::contents(original, i))));
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(file.contents(i).data()) % 64, 0);
    for (int v = 0; v < 2; ++v) {
      EXPECT_EQ(to_string(file.bundle().variants[v].plans[i].plan), to_string(original.variants[v].plans[i].plan));
    }
  }
  const std::vector<BundledPlan>& plans = file.bundle().variants[1].plans;
  EXPECT_EQ(plans[0].plan.inputs[0].integer.hint(), 7);
  EXPECT_EQ(plans[2].plan.buffers[0].layout.sizes[0].range().high, 64);
  EXPECT_EQ(written(file.bundle()), first);
  EXPECT_EQ(first.find("machine code"), first.rfind("machine code"));
}

// If this fails, files that users have would be misread. A change to the sample alone needs a new number.
TEST_F(BundleFileTest, KeepsTheBytesOfVersion1) { EXPECT_EQ(crc32c(bytes(written().substr(64))), 3467526916U); }

TEST_F(BundleFileTest, NoticesEveryTruncationAndChangedByte) {
  const std::string whole = written();
  const std::size_t weight = whole.find(std::string(68, 'A'));
  const std::size_t position = whole.find(std::string(8, 'B'));
  EXPECT_THAT(error_reading(whole + '\0'), HasSubstr("too long"));
  for (std::size_t i = 0; i < whole.size(); ++i) {
    ASSERT_THAT(error_reading(whole.substr(0, i)), HasSubstr("truncated: expected")) << i;
    std::string changed = whole;
    changed[i] ^= static_cast<char>(1 << i % 8);
    if (i - weight < 68 || i - position < 8) {
      const BundleFile file(bytes(changed), "model");
      ASSERT_THAT(error_of([&] { file.verify_weights(); }), HasSubstr(i < position ? "'weight'" : "'position'"));
    } else {
      ASSERT_THAT(error_reading(changed), HasSubstr("expected")) << i;
    }
  }
}

TEST_F(BundleFileTest, NamesANewerFormatAndOtherFiles) {
  std::string file = written();
  const auto extend = [](std::string& description) {
    description[description.rfind('\0', description.size() - 2)] = 9;
  };
  EXPECT_THAT(error_reading(sample::resealed(file, extend)),
              HasSubstr("newer format: expected a known bundle extension, got number 9"));
  file[8] = 2;
  EXPECT_THAT(error_reading(file), HasSubstr("newer format: expected version 1, got version 2"));
  EXPECT_THAT(error_reading("PK\x03\x04"), HasSubstr("not a flyback bundle"));
  EXPECT_THROW(BundleFile{folder_.path()}, BundleError);
  EXPECT_THROW(BundleFile{folder_.path() / "missing"}, BundleError);
}

TEST_F(BundleFileTest, RefusesBrokenPromisesInWritingAndInReading) {
  const std::string good = written();
  const auto refuses = [&](const char* message, const std::function<void(Bundle&)>& damage) {
    Bundle bundle = sample::bundle();
    damage(bundle);
    EXPECT_THAT(error_of([&] { sample::write(path_, bundle); }), HasSubstr(message));
    const auto replace = [&](std::string& description) { description = encode(bundle, {0, 0, 0}).description; };
    EXPECT_THAT(error_reading(sample::resealed(good, replace)), HasSubstr(message));
  };
  refuses("inside the 17 elements", [](Bundle& b) { b.weights[0].offset = 2; });
  refuses("inside the 17 elements", [](Bundle& b) { b.weights[0].strides[0] = std::int64_t{3} << 61; });
  refuses("'x' twice", [](Bundle& b) { b.inputs[1] = "x"; });
  refuses("expected 1 outputs, one for each name, got 2", [](Bundle& b) { b.outputs.pop_back(); });
  refuses("step 1: expected one of 6 buffers, got number 6", [](Bundle& b) { step<Allocate>(b, 1).buffer = 6; });
  refuses("expected 4 arguments, got 3", [](Bundle& b) { step<Launch>(b, 3).arguments.pop_back(); });
  refuses("2 earlier plans, got number 2", [](Bundle& b) { step<HostCall>(b, 8).routine = Branch{0, 2}; });
  refuses("to be on cpu", [](Bundle& b) { entry(b).buffers[3].device = Device::Cuda; });
  refuses("2 symbols, got s2", [](Bundle& b) { entry(b).symbol_count = 2; });
  EXPECT_EQ(read_file(path_), good);
}

TEST_F(BundleFileTest, ReadsAndDescribesAKernel) {
  const std::string first = written(sample::kernel());
  const BundleFile file(path_);
  EXPECT_EQ(written(file.bundle()), first);
  EXPECT_EQ(crc32c(bytes(first.substr(64))), 3584905093U);
  const Plan& plan = file.bundle().variants[0].plans[1].plan;
  const TensorMap& map = std::get<Launch>(plan.steps[1]).maps.at(0);
  EXPECT_THAT(map,
              testing::FieldsAre(plan.buffers[0].layout.sizes, testing::SizeIs(1), ElementsAre(32, 64), 0, 2, true));
  EXPECT_THAT(describe(file), HasSubstr(R"(
Variant for sm_90: float8, BLOCK=32
  x: f8e4m3[s0, 64] with strides [s1, 1]
  alpha: float s2
  out: u32[s0] with strides [1]
  multiprocessors: s3
  needs M >= 2
  parameters: x (tensor map); out (written, aligned); s2 (2 bytes); s0 (2 bytes); scratch u8[128*s0] (written)
  grid: [2*s3, s0, 3] in clusters of [2, 1, 1], cooperative
  block: 128 threads, 70.0 kB of shared memory
)"));
  EXPECT_THAT(describe(file), HasSubstr("sm_90: 2 plans, 1 kernel, for this chip only"));
}

TEST_F(BundleFileTest, RefusesAKernelThatBreaksItsPromises) {
  const std::string good = written(sample::kernel());
  const auto refuses = [&](const char* message, void (*damage)(Plan&, Launch&)) {
    Bundle bundle = sample::kernel();
    Plan& plan = bundle.variants[0].plans[0].plan;
    damage(plan, std::get<Launch>(plan.steps[2]));
    const auto replace = [&](std::string& description) { description = encode(bundle, {}).description; };
    EXPECT_THAT(error_reading(sample::resealed(good, replace)), HasSubstr(message));
  };
  refuses("1 tensor maps, got 0", [](Plan&, Launch& launch) { launch.maps.clear(); });
  refuses("2 sides of its box", [](Plan&, Launch& launch) { launch.maps[0].box.pop_back(); });
  refuses("from 1 to 256, got 257", [](Plan&, Launch& launch) { launch.maps[0].box[0] = 257; });
  refuses("the inputs give, got s4", [](Plan&, Launch& launch) { launch.grid_z = Expr::symbol(4, {}, 0); });
  refuses("condition 0: expected only symbols",
          [](Plan& p, Launch&) { p.declared->conditions[0].margin = Expr::symbol(4, {}, 0); });
  refuses("an integer, got f32", [](Plan& p, Launch&) { p.kernels[0].parameters[3].dtype = DType::Float32; });
  refuses("a float, got i32", [](Plan& p, Launch&) { p.kernels[0].parameters[2].dtype = DType::Int32; });
  refuses("only tensors to be written", [](Plan& p, Launch&) { p.kernels[0].parameters[3].written = true; });
  refuses("the blocks in a cluster", [](Plan& p, Launch&) { p.kernels[0].needs.cluster = {8, 8, 1}; });
  refuses("2 inputs with names", [](Plan& p, Launch&) { p.input_names.pop_back(); });
  refuses("a float to be a symbol", [](Plan& p, Launch&) { p.inputs[1].integer += 1; });
  refuses("the same kind and rank", [](Plan& p, Launch&) { p.inputs[1].kind = Binding::Kind::Integer; });
  refuses("an allocation of its own", [](Plan& p, Launch&) { p.outputs[0] = TensorRef{0, p.buffers[0].layout}; });
  refuses("another step",
          [](Plan& p, Launch&) { p.steps[3] = HostCall{0, "assert", false, {Expr(1)}, {}, Requirement{}}; });
}

TEST_F(BundleFileTest, RefusesAnExpressionThatDoublesAtEachStep) {
  // A symbol, and then 40 nodes that are each the greater of the one before and itself.
  std::string table{41, 2, 0, 0, 2, 2};
  for (char before = 0; before < 40; ++before) table += {6, before, before};
  EXPECT_THAT(error_reading(sample::resealed(written(), [&](std::string& description) { description = table; })),
              HasSubstr("the parts of an expression to be at most 65536"));
}

TEST_F(BundleFileTest, AFailedWriteLeavesOnlyTheOldFile) {
  const mode_t mask = umask(022);
  const std::string old = written();
  umask(mask);
  EXPECT_EQ(fs::status(path_).permissions(), fs::perms{0644});

  rlimit limit{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
  const rlimit small{100, limit.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const std::string error = error_of([&] { written(); });
  setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(error, HasSubstr("File too large"));

  Bundle needy = sample::bundle();
  step<HostCall>(needy, 5).routine = {};
  EXPECT_THAT(error_of([&] { written(needy); }), HasSubstr("convolution, which needs PyTorch"));
  EXPECT_THAT(error_of([&] { sample::write(folder_.path(), sample::bundle()); }), HasSubstr("got a folder"));
  EXPECT_EQ(read_file(path_), old);
  EXPECT_EQ(std::distance(fs::directory_iterator(folder_.path()), {}), 1);
}

TEST_F(BundleFileTest, LeavesNoWeightsResident) {
  Bundle bundle = sample::bundle();
  bundle.storages[0].bytes = (std::int64_t{9} << 20) + 4;
  sample::write(path_, bundle);
  const BundleFile file(path_);
  file.verify_weights();
  std::ifstream maps("/proc/self/smaps");
  std::string word;
  while (maps >> word && !word.ends_with(path_.filename().string())) continue;
  while (maps >> word && word != "Rss:") continue;
  int kibibytes = -1;
  maps >> kibibytes;
  if (kibibytes < 0) GTEST_SKIP() << "this kernel does not report a mapping's resident size";
  EXPECT_EQ(kibibytes, 0);
}

TEST_F(BundleFileTest, DescribesABundleWithoutItsEscapes) {
  Bundle bundle = sample::bundle();
  EXPECT_THAT(libraries_of(bundle.variants[0]), ElementsAre("OpenMP", "oneDNN"));
  EXPECT_THAT(libraries_of(bundle.variants[1]), ElementsAre("cuBLASLt", "cuDNN"));
  EXPECT_EQ(planned_bytes(entry(bundle)), 2 * 8 * 4 * 4);
  bundle.producer = "\x1b[2J\xc2\x9b";
  sample::write(path_, bundle);
  const std::string text = describe(BundleFile(path_));
  for (const char* line :
       {R"(version 1, made by \x1b[2J\xc2\x9b)", "x: f32[s0, 4]", "count: integer s1", "next: integer s2 + 1",
        "1 <= s0 <= 64 (traced at 8)", "s1 - 2 >= 0, or else: count is s1, which is under 2", "or else copied: x",
        "within 32 bits: 4*s0*s1", "with PTX for newer GPUs; needs cuBLASLt, cuDNN", "scale", "weights: 68 bytes",
        "state per instance: 8 bytes", "planned buffers on cpu-avx2: 256 bytes"}) {
    EXPECT_THAT(text, HasSubstr(line));
  }
}

}  // namespace
}  // namespace flyback
