#include "toolchain/doctor.h"

#include <exception>

#include "plan/target.h"
#include "support/text.h"
#include "toolchain/cuda_compiler.h"
#include "toolchain/host_compiler.h"

namespace flyback {
namespace {

void try_building(const KernelCompiler& compiler, Device device, const char* source) {
  static_cast<void>(compiler.compile({.device = device, .name = "a trial kernel", .source = source, .headers = {}}));
}

std::string describe_host_compiler() {
  const HostCompiler compiler(host_isa());
  try_building(compiler, Device::Cpu, "void trial() {}");
  return concat(join(compiler.command(), " "), ", ", compiler.version());
}

std::string describe_cpu() {
  return concat(host_isa(), libmvec_level() != 0 ? ", with" : ", without", " glibc's vector math");
}

std::string describe_nvrtc() {
  const NvrtcApi& api = nvrtc_api();
  try_building(CudaCompiler(api, 90), Device::Cuda, "__global__ void trial() {}");
  return concat(api.path.string(), ", version ", api.version(), ", for GPUs up to sm_",
                api.compute_capabilities.back());
}

std::string line(const char* subject, std::string (*describe)()) {
  try {
    return concat(subject, ": ", describe());
  } catch (const std::exception& error) {
    return concat(subject, ": not usable: ", error.what());
  }
}

}  // namespace

std::vector<std::string> describe_toolchain() {
  return {line("host compiler", describe_host_compiler), line("CPU", describe_cpu), line("NVRTC", describe_nvrtc)};
}

}  // namespace flyback
