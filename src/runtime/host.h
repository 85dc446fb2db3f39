// What a plan needs of the program that it runs in: tensors, memory, threads, and the ops that it leaves alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "plan/plan.h"

namespace flyback {

// A reference to a tensor or any other value of the host's. Null stands for None.
// Functions borrow the values that they are given, and the caller owns those that they return.
struct HostObject;
using HostValue = HostObject*;

using Dims = std::span<const std::int64_t>;

struct TensorInfo {
  std::byte* data = nullptr;  // the first element; null if the tensor has no memory
  DType dtype = DType::Other;
  Device device = Device::Other;
  Dims sizes;  // valid while the tensor lives
  Dims strides;
};

struct Allocation {
  HostValue owner = nullptr;
  std::byte* data = nullptr;  // aligned to 16 bytes on the CPU, and to 256 on a GPU
};

// One run uses a host from one thread. GPU memory belongs to the host's stream, so it may be released while work that
// uses it is still queued there.
class Host {
 public:
  using RangeFunction = void(std::int64_t begin, std::int64_t end, void* context);

  virtual ~Host() = default;

  // False if the value is not a tensor that can be reached through a pointer and strides.
  virtual bool read_tensor(HostValue value, TensorInfo& tensor) = 0;
  virtual std::optional<std::int64_t> read_integer(HostValue value) = 0;
  virtual std::optional<double> read_real(HostValue /*value*/) { return std::nullopt; }
  virtual std::string type_name(HostValue value) = 0;

  virtual Allocation allocate(DType dtype, Device device, Dims sizes, Dims strides) = 0;
  // Memory that is never used as a tensor: its owner is only ever released.
  virtual Allocation allocate_bytes(Device device, std::int64_t bytes) = 0;
  // `offset` counts elements from the first of `base`.
  virtual HostValue view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) = 0;
  // The same, but the host knows that a write to either changes the other, as its autograd must. It may cost more.
  virtual HostValue tracked_view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) {
    return view(base, sizes, strides, offset);
  }
  // A new tensor with the same elements at `strides`.
  virtual HostValue copy(HostValue tensor, Dims strides) = 0;
  // Whether nothing but this reference can reach the tensor's memory.
  virtual bool is_sole_owner(HostValue /*tensor*/) { return false; }
  virtual HostValue make_integer(std::int64_t value) = 0;
  virtual HostValue share(HostValue value) = 0;
  virtual void release(HostValue value) noexcept = 0;

  // `results` start as null. The caller owns those that are set, even after an exception.
  virtual void call(const HostCall& call, std::span<const HostValue> operands, std::span<HostValue> results) = 0;
  // As MatMul describes it. `bias` may be null.
  virtual void cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) = 0;
  // Covers [0, count) with calls of `body`, which does not throw.
  virtual void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction* body, void* context) = 0;

  // The CUstream that GPU work goes to.
  virtual void* stream() = 0;

  // For Parameter::Kind::Faults: a 32-bit word that the GPU can write to.
  virtual void* fault_word() { return nullptr; }

  // For a profiler that is on, a named span of this thread's time. Null if none is.
  virtual void* begin_span(const char* /*name*/) { return nullptr; }
  virtual void end_span(void* /*span*/) noexcept {}

  // Says that what comes next may take a while, so a host with a global lock can let go of it.
  virtual void expect_long_work() {}
  // Asks such a host to take its lock, and so keep its other threads from starting anything, until the next long work.
  // False if one of them may be about to wait for the whole GPU all the same.
  virtual bool pause_other_threads() { return true; }
};

}  // namespace flyback
