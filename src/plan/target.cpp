#include "plan/target.h"

#include <charconv>
#include <memory>

#include "support/error.h"

namespace flyback {
namespace {

constexpr int kOldestComputeCapability = 80;

// 90 for "sm_90" or "sm_90a"; 0 if the name is not a GPU's.
int read_compute_capability(std::string_view name) {
  if (!name.starts_with("sm_")) return 0;
  std::string_view digits = name.substr(3);
  if (digits == "90a") digits.remove_suffix(1);
  if (digits.size() < 2 || digits.size() > 3 || digits.front() == '0') return 0;
  int capability = 0;
  const auto read = std::from_chars(digits.data(), digits.data() + digits.size(), capability);
  return read.ptr == std::to_address(digits.end()) && capability > 0 ? capability : 0;
}

}  // namespace

std::string to_string(Device device) {
  switch (device) {
    case Device::Cpu: return "cpu";
    case Device::Cuda: return "cuda";
    case Device::Other: break;
  }
  return "other";
}

std::string to_string(CpuIsa isa) {
  switch (isa) {
    case CpuIsa::Avx512: return "avx512";
    case CpuIsa::Avx2: return "avx2";
    case CpuIsa::Portable: break;
  }
  return "portable";
}

CpuIsa host_isa() {
#ifdef __x86_64__
  // Every processor that has these three has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && __builtin_cpu_supports("bmi2")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? CpuIsa::Avx512 : CpuIsa::Avx2;
  }
#endif
  return CpuIsa::Portable;
}

Target parse_target(std::string_view name) {
  if (name == "cpu") return {.isa = host_isa()};
  for (const CpuIsa isa : {CpuIsa::Portable, CpuIsa::Avx2, CpuIsa::Avx512}) {
    if (name == concat("cpu-", isa)) return {.isa = isa};
  }
  const int capability = read_compute_capability(name);
  if (capability >= kOldestComputeCapability) return {.isa = host_isa(), .compute_capability = capability};
  throw InputError(concat(capability == 0 ? "unknown target '" : "unsupported GPU '", name,
                          "': use cpu, cpu-portable, cpu-avx2, cpu-avx512, or a GPU of sm_", kOldestComputeCapability,
                          " or newer, such as sm_90"));
}

}  // namespace flyback
