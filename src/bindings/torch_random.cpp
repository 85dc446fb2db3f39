// No stable function moves a generator on, so this uses some that PyTorch exports to C++, and tests what it assumes
// of their types.
#include "bindings/torch_random.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>

#include <mutex>
#include <optional>
#include <utility>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

namespace nb = nanobind;

// The releases whose kernels ops/random.cpp follows.
constexpr std::pair kOldestRelease{2, 11};
constexpr std::pair kNewestRelease{2, 16};

// The start of a c10::GeneratorImpl.
struct GeneratorImpl {
  void* virtual_table;
  std::uint64_t references;
  std::mutex mutex;
  std::int8_t device_type;
  std::int8_t device_index;
};

// An at::PhiloxCudaState.
struct PhiloxState {
  std::int64_t seed;
  std::int64_t offset;
  std::int64_t offset_in_graph;
  bool is_captured;
};

struct GeneratorApi {
  GeneratorImpl* const* (*default_generator)(std::int8_t device) = nullptr;
  PhiloxState (*advance)(GeneratorImpl* generator, std::uint64_t increment) = nullptr;
  std::string obstacle;
};

struct TwisterApi {
  Twister (*get)(GeneratorImpl* generator) = nullptr;
  void (*set)(GeneratorImpl* generator, Twister state) = nullptr;
};

std::string torch_version() {
  return nb::cast<std::string>(nb::str(nb::module_::import_("torch").attr("__version__")));
}

bool is_known_release(const std::string& version) {
  const std::pair release{std::stoi(version), std::stoi(version.substr(version.find('.') + 1))};
  return kOldestRelease <= release && release <= kNewestRelease;
}

GeneratorImpl* generator_in(nb::handle object) {
  return reinterpret_cast<GeneratorImpl*>(nb::cast<std::uintptr_t>(object.attr("_cdata")));
}

// On a generator of its own, which no other thread can have locked.
bool passes_self_test(const GeneratorApi& api, const nb::module_& torch, int cuda_device) {
  constexpr std::int64_t kSeed = 0x0123456789ABCDEF;
  constexpr std::int8_t kCudaDeviceType = 1;
  const nb::object object = torch.attr("Generator")(concat("cuda:", cuda_device));
  object.attr("manual_seed")(kSeed);
  GeneratorImpl* generator = generator_in(object);
  if (generator->device_type != kCudaDeviceType || generator->device_index != cuda_device) return false;
  if (!std::unique_lock(generator->mutex, std::try_to_lock).owns_lock()) return false;
  api.advance(generator, 8);
  const PhiloxState state = api.advance(generator, 4);
  const GeneratorImpl* usual = *api.default_generator(static_cast<std::int8_t>(cuda_device));
  return state.seed == kSeed && state.offset == 8 && state.offset_in_graph == 0 && !state.is_captured &&
         nb::cast<std::int64_t>(object.attr("get_offset")()) == 12 &&
         usual == generator_in(torch.attr("cuda").attr("default_generators").attr("__getitem__")(cuda_device));
}

GeneratorApi load_api(int cuda_device) {
  GeneratorApi api;
  const nb::module_ torch = nb::module_::import_("torch");
  if (const std::string version = torch_version(); !is_known_release(version)) {
    api.obstacle = concat("it is not known how PyTorch ", version, " draws its random numbers");
    return api;
  }
  torch.attr("cuda").attr("init")();
  const SharedLibrary library =
      SharedLibrary::open({"libtorch_cuda.so"}, "PyTorch's libtorch_cuda.so", "Install a CUDA build of PyTorch.");
  if (!library.find("_ZN2at4cuda6detail23getDefaultCUDAGeneratorEa", api.default_generator) ||
      !library.find("_ZN2at17CUDAGeneratorImpl17philox_cuda_stateEm", api.advance) ||
      !passes_self_test(api, torch, cuda_device)) {
    api.obstacle = "the generator of this build of PyTorch cannot be reached from C++";
  }
  return api;
}

// The GIL guards it. A static's own lock could deadlock, since loading runs Python.
const GeneratorApi& generator_api(int cuda_device) {
  static std::optional<GeneratorApi> api;
  if (!api) {
    GeneratorApi loaded = load_api(cuda_device);
    if (!api) api = std::move(loaded);
  }
  return *api;
}

// The GIL guards it too.
const TwisterApi& twister_api() {
  static std::optional<TwisterApi> api;
  if (!api) {
    TwisterApi loaded;
    if (is_known_release(torch_version())) {
      const SharedLibrary library =
          SharedLibrary::open({"libtorch_cpu.so"}, "PyTorch's libtorch_cpu.so", "Install PyTorch again.");
      library.find("_ZN2at16CPUGeneratorImpl6engineEv", loaded.get);
      library.find("_ZN2at16CPUGeneratorImpl10set_engineENS_14mt19937_engineE", loaded.set);
    }
    if (!api) api = loaded;
  }
  return *api;
}

}  // namespace

std::string random_obstacle(int cuda_device) { return generator_api(cuda_device).obstacle; }

std::array<std::int64_t, 3> reserve_random(int cuda_device, std::int64_t increment) {
  const GeneratorApi& api = generator_api(cuda_device);
  if (!api.obstacle.empty()) throw ToolchainError(api.obstacle);
  GeneratorImpl* generator = *api.default_generator(static_cast<std::int8_t>(cuda_device));
  const std::scoped_lock lock(generator->mutex);
  const PhiloxState state = api.advance(generator, increment);
  return {state.seed, state.offset, state.is_captured ? state.offset_in_graph : -1};
}

bool draw_from_cpu_generator(nb::handle generator, const std::function<bool(Twister&)>& draw) {
  const TwisterApi& api = twister_api();
  if (api.get == nullptr || api.set == nullptr) return false;
  GeneratorImpl* impl = generator_in(generator);
  if (impl->device_type != 0 || impl->device_index != -1) return false;
  const std::scoped_lock lock(impl->mutex);
  Twister state = api.get(impl);
  if (!draw(state)) return false;
  api.set(impl, state);
  return true;
}

}  // namespace flyback
