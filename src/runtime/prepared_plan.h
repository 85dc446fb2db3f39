// A plan, made ready to run: kernels are loaded, sizes are slots, and all that is the same on each call is decided.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

#include "plan/plan.h"
#include "runtime/cuda/convolution.h"
#include "runtime/cuda/gpu.h"
#include "runtime/intake.h"
#include "runtime/size_table.h"

namespace flyback {

struct TensorSlots {
  int buffer = -1;
  LayoutSlots layout;
  bool is_whole = false;  // it has its buffer's own layout
};

using ReadyOperand = std::variant<std::monostate, TensorSlots, SizeSlot, ObjectRef>;

struct AllocateTensor {
  int buffer;
  DType dtype;
  Device device;
  LayoutSlots layout;
};

// For memory that the host never sees as a tensor.
struct AllocateBytes {
  int buffer;
  Device device;
  SizeSlot elements;
  SizeSlot bytes;  // if there are any elements
};

// For a single element that the host never sees, in a plan that has many, as an optimizer's step does.
struct TakeFromPool {
  int buffer;
  Device device;
  std::int64_t offset;
};

struct ReuseMemory {
  int buffer;
  int from;
  bool keeps_tensor;  // the tensor that holds the memory already has the buffer's layout
};

struct PassedArgument {
  Parameter::Kind kind;
  DType dtype;
  int buffer;
  SizeSlot value;
};

struct CpuLaunch {
  CpuEntry* entry;
  const char* name;
  std::vector<PassedArgument> arguments;
  SizeSlot work;
  SizeSlot grain;
  SizeSlot scratch_bytes;
  bool is_long;
};

struct MapSlots {
  const TensorMap* map;
  LayoutSlots layout;  // its strides count bytes
};

struct GpuLaunch {
  GpuKernel kernel;
  std::vector<PassedArgument> arguments;
  std::array<SizeSlot, 3> grid;
  std::vector<MapSlots> maps;
};

struct MatMulSlots {
  TensorSlots out;
  TensorSlots a;
  TensorSlots b;
  std::optional<TensorSlots> bias;
};

struct CpuMatMul {
  MatMulSlots tensors;
  bool is_long;
};

struct GpuMatMul {
  MatMulSlots tensors;
  DType dtype;
  bool allow_tf32;
  std::size_t site;  // counts the program's GpuMatMuls
};

struct GpuConvolution {
  std::variant<AllocateTensor, AllocateBytes> allocation;  // of `out`
  TensorSlots out;
  TensorSlots input;
  TensorSlots filters;
  const Convolution* settings;
};

// Whether the executor performs this call itself, and the host never hears of it.
bool is_gpu_convolution(const Plan& plan, const HostCall& call);

struct ReadyCall {
  const HostCall* call;
  std::vector<ReadyOperand> operands;
  Intake results;
  bool is_fallback;
};

// The large ones are held by pointer, so that the list of steps stays dense in the cache.
using ReadyStep = std::variant<AllocateTensor, AllocateBytes, TakeFromPool, ReuseMemory, Release, CpuLaunch, GpuLaunch,
                               std::unique_ptr<const CpuMatMul>, std::unique_ptr<const GpuMatMul>,
                               std::unique_ptr<const GpuConvolution>, std::unique_ptr<const ReadyCall>>;

struct SizeGuard {
  SizeSlot value;
  Assumptions assumed;
};

struct ReadyOutput {
  ReadyOperand operand;
  std::optional<std::size_t> same_as;      // an earlier output that is the same object
  std::optional<TensorSlots> shared_base;  // for a view of memory that another output has too
};

struct PreparedPlan {
  // `cuda_device` is the ordinal of the plan's GPU, or -1.
  PreparedPlan(std::shared_ptr<const Plan> source, int cuda_device);

  std::shared_ptr<const Plan> plan;
  std::shared_ptr<Gpu> gpu;                       // null if no step runs on one
  std::unique_ptr<GpuConvolutions> convolutions;  // null if no step needs them
  SizeTable sizes;
  std::optional<Intake> inputs;
  std::vector<SizeGuard> size_guards;
  std::vector<ReadyStep> steps;  // one for each of the plan's
  std::vector<ReadyOutput> outputs;
  std::vector<int> unreleased;  // the buffers that are still held after the last step

  std::vector<std::size_t> reused_inputs;       // by position
  std::array<std::int64_t, 2> pool_bytes = {};  // on the CPU and on the GPU
  bool writes_inputs = false;
  bool gpu_work_is_long = false;
  std::size_t gpu_matmuls = 0;
  std::size_t most_arguments = 0;
  std::size_t most_maps = 0;
  std::size_t most_operands = 0;
  std::size_t most_results = 0;
};

}  // namespace flyback
