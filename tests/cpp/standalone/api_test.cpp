// The C API's own arguments, and many threads.
#include <malloc.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <barrier>
#include <thread>

#include "bundle_fixture.h"
#include "standalone/variant_choice.h"

// A sanitizer replaces malloc, and then has this.
extern "C" __attribute__((weak, visibility("default"))) std::size_t __sanitizer_get_current_allocated_bytes();

namespace flyback {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class ApiTest : public BundleFixture {
 protected:
  ApiTest() : BundleFixture(Device::Cpu) {}
};

std::size_t heap_bytes() {
  if (__sanitizer_get_current_allocated_bytes != nullptr) return __sanitizer_get_current_allocated_bytes();
  return mallinfo2().uordblks + mallinfo2().hblkhd;
}

TEST_F(ApiTest, DescribesInputs) {
  add_tripling_entry();
  const Model model = load();
  const flyback_input_info& x = model.input(model.input_index("x"));
  EXPECT_THAT(Sizes(x.shape, x.shape + x.ndim), ElementsAre(-1, 2));
  EXPECT_EQ(x.dtype.code, kDLFloat);
  EXPECT_FALSE(x.is_integer || x.is_written);
  EXPECT_EQ(model.output_name(0), "output0");
  EXPECT_EQ(flyback_input(model.get(), 1), nullptr);
  EXPECT_EQ(flyback_input_name(model.get(), 1), nullptr);
  EXPECT_THAT([&] { return model.input_index("y"); }, fails(FLYBACK_BAD_INPUT, "an input (x), but got 'y'"));
}

TEST_F(ApiTest, RefusesNullsAndUnknownOptions) {
  EXPECT_THAT([&] { return Model(path()); }, fails(FLYBACK_BAD_BUNDLE, "model.flyback"));
  add_tripling_entry();
  EXPECT_THAT([&] { load("gpu"); }, fails(FLYBACK_BAD_INPUT, "but got 'gpu'"));
  const Instance instance(load());
  const Tensor x = tensor({1, 2}, {1, 2});
  flyback_model* model = nullptr;
  DLManagedTensorVersioned unset;
  DLManagedTensorVersioned* output = &unset;
  for (const flyback_status status :
       {flyback_load(nullptr, nullptr, &model), flyback_load(path().c_str(), nullptr, nullptr),
        flyback_instance_create(nullptr, nullptr), flyback_instance_reset(nullptr, nullptr),
        flyback_instance_seed(nullptr, 0), flyback_wait(nullptr, nullptr), flyback_input_index(nullptr, "x", nullptr),
        flyback_copy_to(&x.view(), kCpu, nullptr, nullptr), flyback_run(nullptr, &x.view(), 1, &output, 1, nullptr),
        flyback_run(instance.get(), nullptr, 1, &output, 1, nullptr),
        flyback_run(instance.get(), &x.view(), 1, nullptr, 1, nullptr),
        flyback_run(instance.get(), &x.view(), 1, &output, 0, nullptr)}) {
    EXPECT_EQ(status, FLYBACK_BAD_INPUT);
  }
  EXPECT_EQ(output, nullptr);

  struct {
    flyback_run_options known;
    std::int64_t newer;
  } options{};
  const auto run = [&](std::size_t size) {
    options.known.size = size;
    const flyback_status status = flyback_run(instance.get(), &x.view(), 1, &output, 1, &options.known);
    const Tensor owner(output);
    return status == FLYBACK_OK ? "ran" : std::string(flyback_last_error());
  };
  EXPECT_THAT(run(0), HasSubstr("the options' size"));
  EXPECT_EQ(run(sizeof(options)), "ran");
  options.newer = 1;
  EXPECT_THAT(run(sizeof(options)), HasSubstr("does not know"));
  options.known.cpu_threads = -1;
  EXPECT_THAT(run(sizeof(options.known)), HasSubstr("cpu_threads"));
  EXPECT_EQ(run(offsetof(flyback_run_options, cpu_threads)), "ran");
}

TEST_F(ApiTest, ChoosesTheWidestInstructionSetThatRuns) {
  variant().target.isa = CpuIsa::Avx2;
  bundle.variants.emplace_back().target.isa = CpuIsa::Avx512;
  for (const CpuIsa isa : {CpuIsa::Avx2, CpuIsa::Avx512}) {
    EXPECT_EQ(choose_variant(bundle, "", isa).variant->target.isa, isa);
  }
  EXPECT_THAT([&] { choose_variant(bundle, "", CpuIsa::Portable); },
              throws<ToolchainError>("has code for cpu-avx2, cpu-avx512, but this processor is cpu-portable"));
}

TEST_F(ApiTest, EightThreadsShareAModelWithNoGrowthInMemory) {
  constexpr int kThreads = 8;
  constexpr int kCallsEach = 12'500;
  constexpr int kWarmUp = 500;
  add_tripling_entry();
  const Model model = load();
  Instance shared(model);
  bundle.variants = {{}};
  add_totalling_entry();
  Instance totals(load());

  // Measured while every thread waits.
  std::vector<std::size_t> heap;
  heap.reserve(2);
  std::barrier measure(kThreads, [&]() noexcept { heap.push_back(heap_bytes()); });
  std::array<std::uintptr_t, kThreads> lowest{};
  std::array<std::uintptr_t, kThreads> highest{};
  lowest.fill(UINTPTR_MAX);
  std::atomic<int> wrong = 0;
  const flyback_run_options options{0, nullptr, nullptr, 1};
  Floats ones{1, 1};
  Sizes two{2};
  std::int64_t allowed = 0;
  const auto work = [&](int thread) {
    Instance own(model);
    Floats values(128, static_cast<float>(thread));
    for (int call = 0; call < kCallsEach; ++call) {
      if (call == kWarmUp) measure.arrive_and_wait();
      if (call % 4 == 0) {
        totals.run({tensor_at(ones.data(), two), integer_at(allowed)}, options);
        continue;
      }
      Sizes sizes{1 + call % 64, 2};
      const std::vector<Tensor> outputs =
          (call % 2 == 0 ? own : shared).run({tensor_at(values.data(), sizes)}, options);
      wrong += outputs[0].data<float>()[2 * sizes[0] - 1] != 3 * values[0];
      lowest[thread] = std::min(lowest[thread], reinterpret_cast<std::uintptr_t>(outputs[0].data()));
      highest[thread] = std::max(highest[thread], reinterpret_cast<std::uintptr_t>(outputs[0].data()));
    }
    measure.arrive_and_wait();
  };
  {
    std::vector<std::jthread> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
  }
  EXPECT_EQ(wrong, 0);
  EXPECT_EQ(floats_of(totals.run({tensor_at(ones.data(), two), integer_at(allowed)})[0])[0],
            11 + kThreads * kCallsEach / 4);
  // Threads that first meet after the warm-up add a little. One byte lost by each call would add more.
  EXPECT_LT(heap.at(1), heap.at(0) + 64 * 1024);
  EXPECT_LT(std::ranges::max(highest) - std::ranges::min(lowest), 64 * 1024);
}

}  // namespace
}  // namespace flyback
