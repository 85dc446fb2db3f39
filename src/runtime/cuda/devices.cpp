#include "runtime/cuda/devices.h"

#include <array>

#include "runtime/cuda/cublas_lt.h"
#include "runtime/cuda/driver.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr int kOldestCapability = 80;

int device_count(const CudaDriver& driver) {
  int count = 0;
  driver.check(driver.get_device_count(&count), "count the GPUs");
  return count;
}

struct DeviceDescription {
  std::string name;
  Target target;
};

DeviceDescription query_device(const CudaDriver& driver, int ordinal) {
  if (const int count = device_count(driver); ordinal < 0 || ordinal >= count) {
    throw InputError(concat("there is no cuda:", ordinal, ": the number of GPUs that this process sees is ", count));
  }
  const std::string action = concat("query cuda:", ordinal);
  CudaDriver::DeviceId device = 0;
  driver.check(driver.get_device(&device, ordinal), action);
  const auto attribute = [&](int which) {
    int value = 0;
    driver.check(driver.get_device_attribute(&value, which, device), action);
    return value;
  };
  std::array<char, 256> name{};
  driver.check(driver.get_device_name(name.data(), name.size() - 1, device), action);

  Target target;
  target.isa = host_isa();
  target.compute_capability =
      10 * attribute(CudaDriver::kComputeCapabilityMajor) + attribute(CudaDriver::kComputeCapabilityMinor);
  target.multiprocessors = attribute(CudaDriver::kMultiprocessorCount);
  return {name.data(), target};
}

DeviceDescription describe_device(const CudaDriver& driver, int ordinal) {
  DeviceDescription device = query_device(driver, ordinal);
  if (device.target.compute_capability < kOldestCapability) {
    throw ToolchainError(concat(device.name, " (sm_", device.target.compute_capability,
                                ") is not supported: flyback needs sm_", kOldestCapability,
                                " or newer. Use a newer GPU, the CPU or another backend."));
  }
  return device;
}

template <class Describe>
std::string line(const std::string& subject, Describe describe) {
  try {
    return concat(subject, ": ", describe());
  } catch (const Error& error) {
    return concat(subject, ": ", error.what());
  }
}

}  // namespace

Target cuda_target(int ordinal) { return describe_device(cuda_driver(), ordinal).target; }

Target any_cuda_target(int ordinal) { return query_device(cuda_driver(), ordinal).target; }

std::vector<std::string> describe_cuda_runtime() {
  int count = 0;
  std::vector<std::string> lines;
  lines.push_back(line("CUDA driver", [&] {
    count = device_count(cuda_driver());
    return "supports CUDA " + cuda_driver().version();
  }));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    lines.push_back(line(concat("cuda:", ordinal), [&] {
      const auto [name, target] = describe_device(cuda_driver(), ordinal);
      return concat(name, ", sm_", target.compute_capability, ", ", target.multiprocessors, " multiprocessors");
    }));
  }
  lines.push_back(line("cuBLASLt", [] {
    const std::size_t version = cublas_lt().get_version();
    return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
  }));
  return lines;
}

}  // namespace flyback
