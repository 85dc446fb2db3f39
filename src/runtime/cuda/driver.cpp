#include "runtime/cuda/driver.h"

#include <atomic>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

constexpr int kOldestVersion = 12000;

std::atomic<const CudaDriver*> replacement;

CudaDriver open_system_driver() {
  const SharedLibrary library =
      SharedLibrary::open({"libcuda.so.1"}, "the CUDA driver",
                          "Install NVIDIA's driver, release 525 or newer; in a container, give it access to the GPU.");
  CudaDriver driver;
  library.require("cuInit", driver.init);
  library.require("cuDriverGetVersion", driver.get_version);
  library.require("cuGetErrorString", driver.get_error_string);
  library.require("cuDeviceGetCount", driver.get_device_count);
  library.require("cuDeviceGet", driver.get_device);
  library.require("cuDeviceGetName", driver.get_device_name);
  library.require("cuDeviceGetAttribute", driver.get_device_attribute);
  library.require("cuDevicePrimaryCtxRetain", driver.retain_primary_context);
  library.require("cuCtxGetCurrent", driver.get_current_context);
  library.require("cuCtxSetCurrent", driver.set_current_context);
  library.require("cuThreadExchangeStreamCaptureMode", driver.exchange_capture_mode);
  library.require("cuModuleLoadData", driver.load_module);
  library.require("cuModuleGetFunction", driver.get_function);
  library.require("cuLaunchKernel", driver.launch_kernel);
  library.require("cuLaunchKernelEx", driver.launch_with_attributes);
  library.require("cuFuncSetAttribute", driver.set_function_attribute);
  library.require("cuTensorMapEncodeTiled", driver.encode_tensor_map);
  library.require("cuStreamCreate", driver.create_stream);
  library.require("cuStreamBeginCapture_v2", driver.begin_capture);
  library.require("cuStreamEndCapture", driver.end_capture);
  if (!library.find("cuStreamGetCaptureInfo_v3", driver.get_capture_edges)) {
    library.require("cuStreamGetCaptureInfo_v2", driver.get_capture_nodes);
  }
  library.require("cuGraphInstantiateWithFlags", driver.instantiate_graph);
  library.require("cuGraphExecKernelNodeSetParams_v2", driver.set_kernel_node);
  library.require("cuGraphLaunch", driver.launch_graph);
  library.require("cuGraphExecDestroy", driver.destroy_executable);
  library.require("cuGraphDestroy", driver.destroy_graph);
  library.require("cuMemAlloc_v2", driver.allocate);
  library.require("cuMemFree_v2", driver.free);
  library.require("cuMemHostAlloc", driver.allocate_pinned);
  library.require("cuMemHostGetDevicePointer_v2", driver.map_pinned);
  library.require("cuMemFreeHost", driver.free_pinned);
  library.require("cuMemcpyHtoDAsync_v2", driver.copy_to_device);
  library.require("cuMemcpyDtoHAsync_v2", driver.copy_to_host);
  library.require("cuMemcpyDtoDAsync_v2", driver.copy_on_device);
  library.require("cuStreamSynchronize", driver.wait_for_stream);
  library.require("cuCtxSynchronize", driver.wait_for_context);
  library.require("cuStreamIsCapturing", driver.get_capture_status);
  library.require("cuEventCreate", driver.create_timing_event);
  library.require("cuEventDestroy_v2", driver.destroy_timing_event);
  library.require("cuEventRecord", driver.record_timing_event);
  library.require("cuEventElapsedTime", driver.time_between_events);
  return driver;
}

const CudaDriver& system_driver() {
  static const CudaDriver kDriver = open_system_driver();
  return kDriver;
}

int version_number(const CudaDriver& driver) {
  int version = 0;
  driver.check(driver.get_version(&version), "read the CUDA driver's version");
  return version;
}

std::string cure_for(const CudaDriver& driver, CudaDriver::Result result) {
  switch (result) {
    case CudaDriver::kOutOfMemory: return " Free some GPU memory, for instance with torch.cuda.empty_cache().";
    case CudaDriver::kNotInitialized: return " A process forked after CUDA was used cannot use it: spawn it instead.";
    case CudaDriver::kStubLibrary: return " Take the CUDA toolkit's stubs folder out of LD_LIBRARY_PATH.";
    case CudaDriver::kNoDevice: return " Check nvidia-smi and CUDA_VISIBLE_DEVICES.";
    case CudaDriver::kInvalidImage:
    case CudaDriver::kNoBinaryForGpu:
    case CudaDriver::kUnsupportedPtx:
      return concat(" The code was built for another GPU, or by an NVRTC too new for this driver (CUDA ",
                    driver.version(), "): compile for this GPU, or update the driver.");
    case CudaDriver::kAssert:
    case CudaDriver::kLaunchFailed:
      return " An earlier kernel failed, often on an index out of range: CUDA_LAUNCH_BLOCKING=1 shows which.";
    case CudaDriver::kSystemDriverMismatch:
      return " The driver's library and kernel module differ: reboot or reinstall.";
    default: return "";
  }
}

}  // namespace

void CudaDriver::fail(Result result, std::string_view action) const {
  const char* text = nullptr;
  if (get_error_string(result, &text) != kSuccess || text == nullptr) text = "unknown error";
  throw ToolchainError(concat("cannot ", action, ": ", text, " (CUDA error ", result, ").", cure_for(*this, result)));
}

std::string CudaDriver::version() const {
  const int version = version_number(*this);
  return concat(version / 1000, ".", version % 1000 / 10);
}

const CudaDriver& cuda_driver() {
  const CudaDriver* replaced = replacement;
  const CudaDriver& driver = replaced != nullptr ? *replaced : system_driver();
  driver.check(driver.init(0), "start the CUDA driver");
  if (version_number(driver) < kOldestVersion) {
    throw ToolchainError(concat("the CUDA driver is too old: it supports CUDA ", driver.version(),
                                ", and flyback needs 12.0. Update NVIDIA's driver to release 525 or newer."));
  }
  return driver;
}

void replace_cuda_driver(const CudaDriver* driver) { replacement = driver; }

}  // namespace flyback
