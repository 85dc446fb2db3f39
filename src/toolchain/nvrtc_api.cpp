#include "toolchain/nvrtc_api.h"

#include <dlfcn.h>

#include <utility>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {

NvrtcApi NvrtcApi::open(const std::vector<std::string>& names) {
  const SharedLibrary library =
      SharedLibrary::open(names, "NVRTC, which builds GPU kernels",
                          "Install a CUDA build of PyTorch, which brings it, or run `pip install nvidia-cuda-nvrtc`.");
  NvrtcApi api;
  api.path = library.path();
  library.require("nvrtcGetErrorString", api.get_error_string);
  library.require("nvrtcCreateProgram", api.create_program);
  library.require("nvrtcDestroyProgram", api.destroy_program);
  library.require("nvrtcCompileProgram", api.compile_program);
  library.require("nvrtcGetProgramLogSize", api.get_program_log_size);
  library.require("nvrtcGetProgramLog", api.get_program_log);
  library.require("nvrtcGetCUBINSize", api.get_cubin_size);
  library.require("nvrtcGetCUBIN", api.get_cubin);
  library.require("nvrtcGetPTXSize", api.get_ptx_size);
  library.require("nvrtcGetPTX", api.get_ptx);

  Result (*get_version)(int*, int*) = nullptr;
  Result (*count_architectures)(int*) = nullptr;
  Result (*get_architectures)(int*) = nullptr;
  library.require("nvrtcVersion", get_version);
  library.require("nvrtcGetNumSupportedArchs", count_architectures);
  library.require("nvrtcGetSupportedArchs", get_architectures);
  api.check(get_version(&api.major, &api.minor), "give its version");
  int count = 0;
  api.check(count_architectures(&count), "count its architectures");
  api.compute_capabilities.resize(static_cast<std::size_t>(count));
  api.check(get_architectures(api.compute_capabilities.data()), "list its architectures");

  // NVRTC opens its builtins by name, and a wheel's folder is not on the loader's path. Once loaded, they are found.
  // If they are not beside it, NVRTC searches as usual and reports any failure in its log.
  const auto builtins = api.path.parent_path() / concat("libnvrtc-builtins.so.", api.version());
  dlopen(builtins.c_str(), RTLD_LAZY | RTLD_LOCAL);
  return api;
}

std::string NvrtcApi::version() const { return concat(major, '.', minor); }

bool NvrtcApi::at_least(int wanted_major, int wanted_minor) const {
  return std::pair(major, minor) >= std::pair(wanted_major, wanted_minor);
}

void NvrtcApi::check(Result result, const char* action) const {
  if (result != 0) throw ToolchainError(concat(path.string(), " failed to ", action, ": ", get_error_string(result)));
}

const NvrtcApi& nvrtc_api() {
  static const NvrtcApi kApi = NvrtcApi::open({"libnvrtc.so.13", "libnvrtc.so.12"});
  return kApi;
}

}  // namespace flyback
