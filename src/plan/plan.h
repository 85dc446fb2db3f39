// A plan: all that it takes to run a graph, as plain data. The compiler writes it and the runtime reads it.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "plan/dtype.h"
#include "plan/layout.h"
#include "plan/routine.h"
#include "plan/specialisation.h"
#include "plan/target.h"

namespace flyback {

// A place for one tensor or one host object. A buffer starts at its tensor's first element: layout.offset is 0.
// With DType::Other or Device::Other only host calls use it, and only whole.
struct Buffer {
  DType dtype = DType::Other;
  Device device = Device::Other;
  Layout layout;  // as allocated, or as expected of an input or a host call's result
};

struct TensorRef {
  int buffer = -1;
  Layout layout;

  friend bool operator==(const TensorRef&, const TensorRef&) = default;
};

// A host value that flyback does not look into: a float, a bool, a generator, a sparse tensor.
struct ObjectRef {
  int buffer = -1;

  friend bool operator==(const ObjectRef&, const ObjectRef&) = default;
};

// A value that leaves the plan, as an output or as a host call's argument. The first case is None. A TensorRef with its
// buffer's own layout is that very tensor; any other is a view of it.
using Operand = std::variant<std::monostate, TensorRef, Expr, ObjectRef>;

// A value that enters the plan, as an input or as a host call's result. Each size, stride or integer that is a bare
// symbol with no value yet gives that symbol its value. The rest are checked, once all of the group have been read.
struct Binding {
  enum class Kind : std::uint8_t { Ignored, Tensor, Integer, Object, Real };
  Kind kind = Kind::Ignored;
  int buffer = -1;  // of a Tensor or Object
  Expr integer;     // of a Real too, which is a symbol that holds the bits of a double
};

// What a GPU kernel needs of a launch, beyond its threads.
struct LaunchNeeds {
  int shared_bytes = 0;                 // dynamic shared memory
  std::array<int, 3> cluster{1, 1, 1};  // in blocks, which the grid counts too
  bool is_cooperative = false;
  bool starts_early = false;      // it may start before the kernel ahead of it ends, and waits for that one itself
  bool needs_exact_chip = false;  // built for a target such as sm_100a, which runs on no later chip

  friend bool operator==(const LaunchNeeds&, const LaunchNeeds&) = default;
};

struct KernelCode {
  std::string name;  // the entry point
  Device device = Device::Cpu;
  Specialisation parameters;
  int block_threads = 0;  // on a GPU
  std::string binary;     // a shared object or a cubin
  std::string ptx = {};   // in a bundle, for newer GPUs
  LaunchNeeds needs = {};
};

// A CPU kernel's entry point. `arguments` points to each passed argument, as for cuLaunchKernel. It does the work items
// in [begin, end), and may use `scratch`, which is aligned to 64 bytes and is the calling thread's own.
enum class CpuStatus : std::uint8_t { Ok = 0, IndexOutOfRange = 1, DivisionByZero = 2 };
using CpuEntry = int(void* const* arguments, std::int64_t begin, std::int64_t end, void* scratch);

// For a Pointer, Scalar or Map, a buffer and an offset in elements; for a Size, Reach or Real, the value alone; for
// Faults, nothing.
struct LaunchArgument {
  int buffer = -1;
  Expr value;
};

// What cuTensorMapEncodeTiled takes, but for the base. Dims are outermost first.
struct TensorMap {
  Shape sizes;
  std::vector<Expr> byte_strides;  // of all but the innermost dim
  std::vector<int> box;
  int element_type = 0;  // a CUtensorMapDataType
  int swizzle = 0;       // a CUtensorMapSwizzle
  bool fills_with_nan = false;
};

inline constexpr std::size_t kMostTensorMapDims = 5;
inline constexpr std::array<std::int64_t, 3> kLargestGrid{2147483647, 65535, 65535};

struct Launch {
  int kernel = -1;
  std::vector<LaunchArgument> arguments;  // one for each parameter, passed or not
  Expr work;                              // blocks along the grid's x, or CPU work items; 0 skips the launch
  Expr grain = 1;                         // on the CPU: the fewest items that are worth a thread
  Expr scratch_bytes;                     // on the CPU: for each thread
  Expr grid_y = 1;                        // 0 skips the launch too
  Expr grid_z = 1;
  std::vector<TensorMap> maps = {};  // one for each Map parameter
};

// out = a @ b + bias, all of one float dtype, with a leading batch dim on all three or on none. In `a` and `b` one of
// the last two dims has stride 1 (or size 1) and the other's stride spans it; a batch stride may be 0. The rows of
// `out` are contiguous, and may be padded. `bias` is a contiguous vector with an element for each column, never with a
// batch. The contracted size is at least 1; any other may be 0.
struct MatMul {
  TensorRef out;
  TensorRef a;
  TensorRef b;
  std::optional<TensorRef> bias;
  bool allow_tf32 = false;
};

// An op that the host runs.
struct HostCall {
  int callee = -1;          // the host's own number for it
  std::string op;           // for messages
  bool is_library = false;  // a convolution or attention, not a fallback: it keeps no reference to its operands
  std::vector<Operand> operands;
  std::vector<Binding> results;
  Routine routine = {};
};

// torch.distributed's calls, its waits among them. They are not is_library, since they hold on to their operands.
inline bool is_collective(std::string_view op) {
  return op.starts_with("_c10d_functional.") || op.starts_with("_dtensor.shard_dim_alltoall.");
}
inline bool is_wait(std::string_view op) { return op.starts_with("_c10d_functional.wait_tensor"); }

struct Allocate {
  int buffer = -1;
};

// `buffer` takes over the memory of `from`, which has its dtype, device and span, and is not used again. If that is an
// input which the caller still holds, the plan works on a copy.
struct Reuse {
  int buffer = -1;
  int from = -1;
};

// Drops the plan's reference to a buffer, be it an input, an allocation or a host call's result.
struct Release {
  int buffer = -1;
};

using Step = std::variant<Allocate, Reuse, Release, Launch, MatMul, HostCall>;

// It holds where `margin` is at least 0.
struct Condition {
  Expr margin;
  std::string text;  // as "K == 1"
};

// A plan for one variant of a declared kernel has this. Such a plan takes its inputs as they lie, copying none, and
// declines any that do not fit it: see runtime/kernel_set.h.
struct Declared {
  std::string variant;  // for messages
  std::vector<Condition> conditions;
};

struct Plan {
  int symbol_count = 0;
  std::vector<Buffer> buffers;
  std::vector<Binding> inputs;
  std::vector<std::string> input_names;  // of the first few, for messages
  std::vector<KernelCode> kernels;
  std::vector<Step> steps;
  std::vector<Operand> outputs;     // equal TensorRefs are one object
  int multiprocessors_symbol = -1;  // if set, this symbol is the number that the GPU has
  std::optional<Declared> declared = {};
};

// Something that a launch assumes, and that only a run can confirm.
struct Guard {
  int buffer = -1;  // if set, the guard is on the address of this input or host call's result
  Expr value;       // otherwise on this size, whose symbols all come from the inputs
  Assumptions assumed;
};

// Each distinct guard that the plan's specialisations call for.
std::vector<Guard> guards_of(const Plan& plan);

// What may be assumed of a call's inputs: the compiler specialises by it, and the runtime reports it when a guard
// fails.
struct Facts {
  std::vector<Assumptions> symbols;  // by id; nothing for a symbol that a step defines
  std::vector<bool> aligned_inputs;  // by input; true for any that is not a tensor
  bool small_indices = true;         // false once a Reach has failed to fit in 32 bits

  friend bool operator==(const Facts&, const Facts&) = default;
};

// What holds in both.
Facts common(const Facts& a, const Facts& b);

std::string to_string(const Plan& plan);

}  // namespace flyback
