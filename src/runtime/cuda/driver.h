// The CUDA driver's functions, with the few types and constants that they need. The values are those of cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace flyback {

struct CudaDriver {
  using Result = int;
  using DeviceId = int;
  using Context = struct OpaqueContext*;
  using Module = struct OpaqueModule*;
  using Function = struct OpaqueFunction*;
  using Graph = struct OpaqueGraph*;
  using GraphExec = struct OpaqueGraphExec*;
  using Node = struct OpaqueNode*;

  static constexpr Result kSuccess = 0;
  static constexpr Result kOutOfMemory = 2;
  static constexpr Result kNotInitialized = 3;
  static constexpr Result kStubLibrary = 34;
  static constexpr Result kNoDevice = 100;
  static constexpr Result kInvalidImage = 200;
  static constexpr Result kNoBinaryForGpu = 209;
  static constexpr Result kUnsupportedPtx = 222;
  static constexpr Result kAssert = 710;
  static constexpr Result kLaunchFailed = 719;
  static constexpr Result kSystemDriverMismatch = 803;

  static constexpr int kMultiprocessorCount = 16;
  static constexpr int kComputeCapabilityMajor = 75;
  static constexpr int kComputeCapabilityMinor = 76;

  static constexpr int kMostDynamicSharedBytes = 8;
  static constexpr int kAllowsLargeClusters = 14;

  struct LaunchAttribute {
    enum Id : int {
      Cooperative = 2,
      Cluster = 4,
      ClusterScheduling = 5,
      EarlyStart = 6
    };  // NOLINT(performance-enum-size)
    Id id;
    alignas(8) std::array<unsigned, 16> value;
  };
  static constexpr unsigned kSpreadClusters = 1;

  struct LaunchConfig {
    std::array<unsigned, 3> grid;
    std::array<unsigned, 3> block;
    unsigned shared_bytes;
    void* stream;
    const LaunchAttribute* attributes;
    unsigned attribute_count;
  };

  struct alignas(128) EncodedMap {
    std::array<std::uint64_t, 16> opaque;
  };
  static constexpr int kPromoteTo128Bytes = 2;

  struct KernelNode {
    Function function;
    std::array<unsigned, 3> grid;
    std::array<unsigned, 3> block;
    unsigned shared_bytes;
    void** arguments;
    void** extra = nullptr;
    void* kernel = nullptr;  // these two are read only if there is no function
    Context context = nullptr;
  };

  static constexpr int kCaptureModeRelaxed = 2;
  static constexpr int kCaptureIsActive = 1;
  static constexpr unsigned kNonBlockingStream = 1;
  static constexpr unsigned kPinnedAndMapped = 2;

  Result (*init)(unsigned flags) = nullptr;
  Result (*get_version)(int* version) = nullptr;
  Result (*get_error_string)(Result result, const char** text) = nullptr;
  Result (*get_device_count)(int* count) = nullptr;
  Result (*get_device)(DeviceId* device, int ordinal) = nullptr;
  Result (*get_device_name)(char* name, int length, DeviceId device) = nullptr;
  Result (*get_device_attribute)(int* value, int attribute, DeviceId device) = nullptr;
  Result (*retain_primary_context)(Context* context, DeviceId device) = nullptr;
  Result (*get_current_context)(Context* context) = nullptr;
  Result (*set_current_context)(Context context) = nullptr;
  Result (*exchange_capture_mode)(int* mode) = nullptr;
  Result (*load_module)(Module* module, const void* image) = nullptr;
  Result (*get_function)(Function* function, Module module, const char* name) = nullptr;
  Result (*launch_kernel)(Function function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                          unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** arguments,
                          void** extra) = nullptr;
  Result (*launch_with_attributes)(const LaunchConfig* config, Function function, void** arguments,
                                   void** extra) = nullptr;
  Result (*set_function_attribute)(Function function, int attribute, int value) = nullptr;
  Result (*encode_tensor_map)(EncodedMap* map, int element_type, unsigned rank, void* base, const std::uint64_t* sizes,
                              const std::uint64_t* byte_strides, const std::uint32_t* box,
                              const std::uint32_t* element_strides, int interleave, int swizzle, int promotion,
                              int fill) = nullptr;

  Result (*create_stream)(void** stream, unsigned flags) = nullptr;
  Result (*begin_capture)(void* stream, int mode) = nullptr;
  Result (*end_capture)(void* stream, Graph* graph) = nullptr;
  Result (*get_capture_nodes)(void* stream, int* status, std::uint64_t* id, Graph* graph, const Node** nodes,
                              std::size_t* count) = nullptr;
  // Null before CUDA 12.3. From then on the one above fails if an edge is not a plain one.
  Result (*get_capture_edges)(void* stream, int* status, std::uint64_t* id, Graph* graph, const Node** nodes,
                              const void** edges, std::size_t* count) = nullptr;
  Result (*instantiate_graph)(GraphExec* executable, Graph graph, unsigned long long flags) = nullptr;
  Result (*set_kernel_node)(GraphExec executable, Node node, const KernelNode* launch) = nullptr;
  Result (*launch_graph)(GraphExec executable, void* stream) = nullptr;
  Result (*destroy_executable)(GraphExec executable) = nullptr;
  Result (*destroy_graph)(Graph graph) = nullptr;

  // A CUdeviceptr is a 64-bit integer, which is passed as a pointer is.
  using Copy = Result (*)(void* to, const void* from, std::size_t bytes, void* stream);
  Result (*allocate)(void** memory, std::size_t bytes) = nullptr;
  Result (*free)(void* memory) = nullptr;
  Result (*allocate_pinned)(void** memory, std::size_t bytes, unsigned flags) = nullptr;
  Result (*map_pinned)(void** on_device, void* memory, unsigned flags) = nullptr;
  Result (*free_pinned)(void* memory) = nullptr;
  Copy copy_to_device = nullptr;
  Copy copy_to_host = nullptr;
  Copy copy_on_device = nullptr;
  Result (*wait_for_stream)(void* stream) = nullptr;
  Result (*wait_for_context)() = nullptr;

  Result (*get_capture_status)(void* stream, int* status) = nullptr;
  Result (*create_timing_event)(void** event, unsigned flags) = nullptr;
  Result (*destroy_timing_event)(void* event) = nullptr;
  Result (*record_timing_event)(void* event, void* stream) = nullptr;
  Result (*time_between_events)(float* milliseconds, void* start, void* end) = nullptr;

  // Throws a ToolchainError of the form "cannot <action>: <cause>. <cure>".
  void check(Result result, std::string_view action) const {
    if (result != kSuccess) [[unlikely]]
      fail(result, action);
  }
  [[noreturn]] void fail(Result result, std::string_view action) const;

  // The newest CUDA release that the driver supports, as "13.0".
  [[nodiscard]] std::string version() const;
};

// The driver, opened and initialised. One that is missing, too old or broken is a ToolchainError.
const CudaDriver& cuda_driver();

// For tests: makes cuda_driver() use `driver`, or the system's again if it is null. See also Gpu::forget_all().
void replace_cuda_driver(const CudaDriver* driver);

}  // namespace flyback
