// A CUDA driver that runs no kernels and records what it is asked. Its memory is the CPU's.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "plan/plan.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/gpu.h"

namespace flyback {

struct RecordedLaunch {
  std::string kernel;
  unsigned blocks = 0;
  unsigned threads = 0;
  void* stream = nullptr;
  int device = -1;                       // whose context was current
  std::vector<std::uint64_t> arguments;  // each zero-extended, if the kernel was declared; of a map, its base
  std::array<unsigned, 3> grid{};
  LaunchNeeds needs = {};  // as the launch gave them
};

// Innermost first, as the driver takes them.
struct RecordedMap {
  void* base = nullptr;
  std::vector<std::uint64_t> sizes;
  std::vector<std::uint64_t> byte_strides;
  std::vector<std::uint32_t> box;
  int element_type = 0;
  int swizzle = 0;
  int fill = 0;
};

// It stands in for the system's driver while it lives, and must outlive the executors made meanwhile. It has two GPUs.
// A graph of its own stream's work performs that work when it is launched, but its kernels must have been declared.
// As the real one does, it refuses work in the wrong context, and set-up during a capture unless that is relaxed.
class RecordingDriver {
 public:
  static constexpr CudaDriver::Result kInvalidValue = 1;
  static constexpr CudaDriver::Result kInvalidContext = 201;
  static constexpr CudaDriver::Result kCaptureUnsupported = 900;
  static constexpr CudaDriver::Result kCaptureInvalidated = 901;

  int version = 13000;
  int compute_capability = 90;
  int multiprocessors = 132;
  bool is_capturing = false;  // the caller's stream, whose launches are recorded at once
  CudaDriver::Result init_result = 0;
  CudaDriver::Result load_result = 0;
  CudaDriver::Result launch_result = 0;
  std::string failing_graph_call;  // "begin", "kernel", "end", "instantiate", "patch" or "launch"

  // The bytes of each argument, which the real driver reads in the binary.
  std::map<std::string, std::vector<int>> signatures;

  std::size_t capacity = std::size_t{1} << 30;
  std::function<void(const RecordedLaunch&, void** arguments)> on_launch;  // may do a kernel's work

  int modules_loaded = 0;
  std::vector<std::string> images;  // each module's, up to its first null byte
  std::vector<RecordedLaunch> launches;
  std::vector<RecordedMap> maps;
  int allocations = 0;
  std::size_t allocated_bytes = 0;
  std::size_t uploaded_bytes = 0;
  int pinned_blocks = 0;
  std::vector<void*> waits;  // for streams
  int context_waits = 0;
  int live_graphs = 0;  // executable ones too
  int graph_launches = 0;
  int patches = 0;
  float clock_milliseconds = 0;  // what a timing event records; on_launch may advance it
  int timing_events = 0;

  static inline thread_local int current_device = -1;  // of the thread's context
  static inline thread_local int capture_mode = 0;

  RecordingDriver() {
    self = this;
    current_device = -1;
    fill_queries();
    fill_contexts();
    fill_kernels();
    fill_memory();
    fill_copies();
    fill_capture();
    fill_graphs();
    fill_timing();
    replace_cuda_driver(&table_);
    Gpu::forget_all();
  }
  RecordingDriver(const RecordingDriver&) = delete;
  RecordingDriver& operator=(const RecordingDriver&) = delete;
  ~RecordingDriver() {
    Gpu::forget_all();
    replace_cuda_driver(nullptr);
    for (const auto& [memory, bytes] : blocks_) std::free(const_cast<char*>(memory));
  }

  // Takes the signatures from a plan's specialisations.
  void declare(const Plan& plan) {
    for (const KernelCode& kernel : plan.kernels) {
      std::vector<int>& signature = signatures[kernel.name] = {};
      for (const Parameter& parameter : kernel.parameters) {
        if (parameter.passed_bytes() != 0) signature.push_back(parameter.passed_bytes());
      }
    }
  }

  static bool allows_set_up() { return !self->is_capturing || capture_mode == CudaDriver::kCaptureModeRelaxed; }

  // Does a library's work on a stream: now, or at each launch of the graph that is being captured.
  static void enqueue(void* stream, std::function<void(void* stream)> work) {
    if (!self->is_captured(stream)) return work(stream);
    self->capture_->nodes.push_back({std::move(work)});
  }

 private:
  struct GraphNode {
    std::function<void(void* stream)> library_work;  // empty for a kernel
    CudaDriver::Function function = nullptr;
    CudaDriver::LaunchConfig config = {};
    std::vector<CudaDriver::LaunchAttribute> attributes = {};
    std::vector<std::vector<char>> arguments = {};
  };

  // A node's handle is its index, plus one.
  struct Graph {
    std::vector<GraphNode> nodes;
    std::shared_ptr<bool> is_alive = std::make_shared<bool>(true);  // of the graph that an executable one came from
    void* stream = nullptr;                                         // of an executable one's first launch
  };

  struct Function {
    std::string name;
    int device;
    unsigned most_shared_bytes = 48 * 1024;
  };

  // A context or a module is its device's ordinal, plus one so that null is none.
  template <class Handle>
  static Handle handle_of(int device) {
    return reinterpret_cast<Handle>(static_cast<std::intptr_t>(device + 1));
  }
  static int device_of(void* handle) { return static_cast<int>(reinterpret_cast<std::intptr_t>(handle)) - 1; }

  template <class T>
  static CudaDriver::Result give(T* place, T value) {
    *place = value;
    return CudaDriver::kSuccess;
  }

  void fill_queries() {
    table_.init = [](unsigned) { return self->init_result; };
    table_.get_version = [](int* result) { return give(result, self->version); };
    table_.get_error_string = [](int, const char** text) { return give<const char*>(text, "a fake failure"); };
    table_.get_device_count = [](int* count) { return give(count, 2); };
    table_.get_device = [](int* device, int ordinal) { return give(device, ordinal); };
    table_.get_device_name = [](char* name, int length, int) {
      return std::snprintf(name, length, "Fake GPU") > 0 ? 0 : 1;
    };
    table_.get_device_attribute = [](int* value, int attribute, int) {
      if (attribute == CudaDriver::kComputeCapabilityMajor) return give(value, self->compute_capability / 10);
      if (attribute == CudaDriver::kComputeCapabilityMinor) return give(value, self->compute_capability % 10);
      return attribute == CudaDriver::kMultiprocessorCount ? give(value, self->multiprocessors) : 1;
    };
  }

  void fill_contexts() {
    using Context = CudaDriver::Context;
    table_.retain_primary_context = [](Context* context, int device) {
      return give(context, handle_of<Context>(device));
    };
    table_.get_current_context = [](Context* context) { return give(context, handle_of<Context>(current_device)); };
    table_.set_current_context = [](Context context) { return give(&current_device, device_of(context)); };
    table_.exchange_capture_mode = [](int* mode) { return give(mode, std::exchange(capture_mode, *mode)); };
  }

  void fill_kernels() {
    table_.load_module = [](CudaDriver::Module* module, const void* image) {
      if (current_device < 0) return kInvalidContext;
      if (!allows_set_up()) return kCaptureUnsupported;
      if (self->load_result != 0) return self->load_result;
      ++self->modules_loaded;
      self->images.emplace_back(static_cast<const char*>(image));
      return give(module, handle_of<CudaDriver::Module>(current_device));
    };
    table_.get_function = [](CudaDriver::Function* function, CudaDriver::Module module, const char* name) {
      self->functions_.push_back({name, device_of(module)});
      return give(function, reinterpret_cast<CudaDriver::Function>(&self->functions_.back()));
    };
    table_.set_function_attribute = [](CudaDriver::Function handle, int attribute, int value) {
      if (attribute != CudaDriver::kMostDynamicSharedBytes) return CudaDriver::kSuccess;
      if (value > 227 * 1024) return kInvalidValue;
      return give(&reinterpret_cast<Function*>(handle)->most_shared_bytes, static_cast<unsigned>(value));
    };
    table_.launch_with_attributes = launch;
    table_.launch_kernel = [](CudaDriver::Function handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                              unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                              void** arguments, void**) {
      const CudaDriver::LaunchConfig config{
          {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, nullptr, 0};
      return launch(&config, handle, arguments, nullptr);
    };
    table_.encode_tensor_map = [](CudaDriver::EncodedMap* map, int type, unsigned rank, void* base,
                                  const std::uint64_t* sizes, const std::uint64_t* strides, const std::uint32_t* box,
                                  const std::uint32_t*, int, int swizzle, int, int fill) {
      if (current_device < 0) return kInvalidContext;
      if (reinterpret_cast<std::uintptr_t>(base) % 16 != 0) return kInvalidValue;
      self->maps.push_back(
          {base, {sizes, sizes + rank}, {strides, strides + rank - 1}, {box, box + rank}, type, swizzle, fill});
      return give(map, {{reinterpret_cast<std::uintptr_t>(base)}});
    };
  }

  static CudaDriver::Result launch(const CudaDriver::LaunchConfig* config, CudaDriver::Function handle,
                                   void** arguments, void**) {
    using Attribute = CudaDriver::LaunchAttribute;
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.device != current_device) return kInvalidContext;
    if (config->shared_bytes > function.most_shared_bytes) return kInvalidValue;
    if (self->launch_result != 0) return self->launch_result;
    if (self->is_captured(config->stream)) return self->capture_kernel(*config, handle, arguments);
    const auto all = [](const std::array<unsigned, 3>& sides) { return sides[0] * sides[1] * sides[2]; };
    RecordedLaunch launch{function.name, all(config->grid), all(config->block), config->stream, current_device, {},
                          config->grid};
    launch.needs.shared_bytes = static_cast<int>(config->shared_bytes);
    for (const auto& [id, value] : std::span(config->attributes, config->attribute_count)) {
      if (id == Attribute::Cluster) std::copy_n(value.begin(), 3, launch.needs.cluster.begin());
      launch.needs.is_cooperative |= id == Attribute::Cooperative && value[0] == 1;
      launch.needs.starts_early |= id == Attribute::EarlyStart && value[0] == 1;
    }
    if (self->on_launch) self->on_launch(launch, arguments);
    for (const int bytes : self->signatures[function.name]) {
      std::memcpy(&launch.arguments.emplace_back(0), *arguments++, std::min(bytes, 8));
    }
    self->launches.push_back(launch);
    return CudaDriver::kSuccess;
  }

  [[nodiscard]] bool is_captured(const void* stream) const { return capture_ != nullptr && stream == &capture_; }
  static bool fails(const char* call) { return self->failing_graph_call == call; }

  void copy_arguments(GraphNode& node, void** arguments) const {
    node.arguments.clear();
    for (const int bytes : signatures.at(reinterpret_cast<Function*>(node.function)->name)) {
      const char* first = static_cast<const char*>(*arguments++);
      node.arguments.emplace_back(first, first + bytes);
    }
  }

  CudaDriver::Result capture_kernel(const CudaDriver::LaunchConfig& config, CudaDriver::Function function,
                                    void** arguments) {
    if (fails("kernel") || !signatures.contains(reinterpret_cast<Function*>(function)->name))
      return kCaptureUnsupported;
    capture_->nodes.push_back({{}, function, config, {config.attributes, config.attributes + config.attribute_count}});
    copy_arguments(capture_->nodes.back(), arguments);
    latest_node_ = reinterpret_cast<CudaDriver::Node>(capture_->nodes.size());
    return CudaDriver::kSuccess;
  }

  void fill_capture() {
    table_.create_stream = [](void** stream, unsigned flags) {
      return flags == CudaDriver::kNonBlockingStream ? give<void*>(stream, &self->capture_) : kInvalidValue;
    };
    table_.begin_capture = [](void* stream, int mode) {
      if (current_device < 0) return kInvalidContext;
      if (stream != &self->capture_ || self->capture_ || mode != CudaDriver::kCaptureModeRelaxed) return kInvalidValue;
      if (fails("begin")) return kCaptureUnsupported;
      self->capture_ = std::make_unique<Graph>();
      return CudaDriver::kSuccess;
    };
    table_.get_capture_nodes = [](void* stream, int* status, std::uint64_t*, CudaDriver::Graph*,
                                  const CudaDriver::Node** nodes, std::size_t* count) {
      *nodes = &self->latest_node_;
      *count = 1;
      return give(status, self->is_captured(stream) ? CudaDriver::kCaptureIsActive : 0);
    };
    table_.end_capture = [](void* stream, CudaDriver::Graph* graph) {
      if (!self->is_captured(stream)) return kInvalidValue;
      std::unique_ptr<Graph> captured = std::move(self->capture_);
      if (fails("end")) return kCaptureInvalidated;
      ++self->live_graphs;
      return give(graph, reinterpret_cast<CudaDriver::Graph>(captured.release()));
    };
  }

  void fill_graphs() {
    using Exec = CudaDriver::GraphExec;
    table_.instantiate_graph = [](Exec* executable, CudaDriver::Graph graph, unsigned long long) {
      if (fails("instantiate")) return CudaDriver::kOutOfMemory;
      ++self->live_graphs;
      return give(executable, reinterpret_cast<Exec>(new Graph(*reinterpret_cast<Graph*>(graph))));
    };
    table_.set_kernel_node = [](Exec executable, CudaDriver::Node handle, const CudaDriver::KernelNode* launch) {
      Graph& graph = *reinterpret_cast<Graph*>(executable);
      GraphNode& node = graph.nodes.at(reinterpret_cast<std::uintptr_t>(handle) - 1);
      if (fails("patch") || !*graph.is_alive || node.function != launch->function) return kInvalidValue;
      node.config = {launch->grid, launch->block, launch->shared_bytes, nullptr, nullptr, node.config.attribute_count};
      self->copy_arguments(node, launch->arguments);
      ++self->patches;
      return CudaDriver::kSuccess;
    };
    table_.launch_graph = launch_graph;
    table_.destroy_executable = [](Exec executable) { return destroy(reinterpret_cast<Graph*>(executable)); };
    table_.destroy_graph = [](CudaDriver::Graph handle) {
      auto* graph = reinterpret_cast<Graph*>(handle);
      *graph->is_alive = false;
      return destroy(graph);
    };
  }

  // It refuses a second stream, which the real one would make wait for the first.
  static CudaDriver::Result launch_graph(CudaDriver::GraphExec executable, void* stream) {
    Graph& graph = *reinterpret_cast<Graph*>(executable);
    if (fails("launch") || (graph.stream != nullptr && graph.stream != stream)) return kInvalidValue;
    graph.stream = stream;
    ++self->graph_launches;
    for (GraphNode& node : graph.nodes) {
      if (node.library_work) {
        node.library_work(stream);
        continue;
      }
      std::vector<void*> arguments;
      for (std::vector<char>& argument : node.arguments) arguments.push_back(argument.data());
      node.config.stream = stream;
      node.config.attributes = node.attributes.data();
      if (const int result = launch(&node.config, node.function, arguments.data(), nullptr)) return result;
    }
    return CudaDriver::kSuccess;
  }

  static CudaDriver::Result destroy(Graph* graph) {
    if (!allows_set_up()) return kCaptureUnsupported;
    --self->live_graphs;
    delete graph;
    return CudaDriver::kSuccess;
  }

  void fill_memory() {
    table_.allocate = [](void** memory, std::size_t bytes) {
      if (current_device < 0) return kInvalidContext;
      if (!allows_set_up()) return kCaptureUnsupported;
      if (bytes == 0) return kInvalidValue;
      if (bytes > self->capacity - self->allocated_bytes) return CudaDriver::kOutOfMemory;
      if (posix_memalign(memory, 256, bytes) != 0) return CudaDriver::kOutOfMemory;
      self->blocks_[static_cast<char*>(*memory)] = bytes;
      self->allocated_bytes += bytes;
      ++self->allocations;
      return CudaDriver::kSuccess;
    };
    table_.free = [](void* memory) {
      if (current_device < 0) return kInvalidContext;
      self->allocated_bytes -= self->blocks_.at(static_cast<char*>(memory));
      self->blocks_.erase(static_cast<char*>(memory));
      std::free(memory);
      return CudaDriver::kSuccess;
    };
    table_.allocate_pinned = [](void** memory, std::size_t bytes, unsigned) {
      if (current_device < 0) return kInvalidContext;
      ++self->pinned_blocks;
      return give(memory, std::memset(std::malloc(bytes), 1, bytes));
    };
    table_.map_pinned = [](void** on_device, void* memory, unsigned) { return give(on_device, memory); };
    table_.free_pinned = [](void* memory) {
      --self->pinned_blocks;
      std::free(memory);
      return CudaDriver::kSuccess;
    };
  }

  [[nodiscard]] bool is_on_device(const void* memory, std::size_t bytes) const {
    const auto* begin = static_cast<const char*>(memory);
    auto block = blocks_.upper_bound(begin);
    if (block == blocks_.begin()) return false;
    --block;
    return begin + bytes <= block->first + block->second;
  }

  template <bool kToDevice, bool kFromDevice>
  static CudaDriver::Result copy(void* to, const void* from, std::size_t bytes, void*) {
    if (current_device < 0) return kInvalidContext;
    if (self->is_on_device(to, bytes) != kToDevice || self->is_on_device(from, bytes) != kFromDevice) {
      return kInvalidValue;
    }
    if (!kFromDevice) self->uploaded_bytes += bytes;
    std::memcpy(to, from, bytes);
    return CudaDriver::kSuccess;
  }

  void fill_copies() {
    table_.copy_to_device = copy<true, false>;
    table_.copy_to_host = copy<false, true>;
    table_.copy_on_device = copy<true, true>;
    table_.wait_for_stream = [](void* stream) {
      self->waits.push_back(stream);
      return current_device < 0 ? kInvalidContext : CudaDriver::kSuccess;
    };
    table_.wait_for_context = [] {
      ++self->context_waits;
      return current_device < 0 ? kInvalidContext : CudaDriver::kSuccess;
    };
  }

  void fill_timing() {
    table_.get_capture_status = [](void*, int* status) { return give(status, self->is_capturing ? 1 : 0); };
    table_.create_timing_event = [](void** event, unsigned) {
      if (current_device < 0) return kInvalidContext;
      ++self->timing_events;
      return give<void*>(event, new float);
    };
    table_.destroy_timing_event = [](void* event) {
      --self->timing_events;
      delete static_cast<float*>(event);
      return CudaDriver::kSuccess;
    };
    table_.record_timing_event = [](void* event, void*) {
      return give(static_cast<float*>(event), self->clock_milliseconds);
    };
    table_.time_between_events = [](float* milliseconds, void* start, void* end) {
      return give(milliseconds, *static_cast<float*>(end) - *static_cast<float*>(start));
    };
  }

  static inline RecordingDriver* self = nullptr;
  CudaDriver table_;
  std::deque<Function> functions_;
  std::unique_ptr<Graph> capture_;  // under way. Its address is the stream that was created
  CudaDriver::Node latest_node_ = nullptr;
  std::map<const char*, std::size_t> blocks_;
};

}  // namespace flyback
