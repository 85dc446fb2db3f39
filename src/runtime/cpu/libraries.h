// What a bundle uses on the CPU in PyTorch's place: OpenMP's threads, and oneDNN for products and convolutions.
// Each is loaded on first use, and a missing one is a ToolchainError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "plan/routine.h"
#include "runtime/host.h"

namespace flyback {

// As Host::parallel_for, on the threads that oneDNN uses too.
void openmp_parallel_for(std::int64_t count, std::int64_t grain, Host::RangeFunction* body, void* context);

// Sets how many threads this thread's parallel work takes, for a scope. 0 leaves OpenMP's number.
class ThreadLimit {
 public:
  explicit ThreadLimit(int threads);
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;
  ~ThreadLimit();

 private:
  int previous_ = 0;
};

// One model's float32 products and convolutions. Any number of threads may use it at once.
class CpuLibrary {
 public:
  CpuLibrary();  // loads oneDNN
  ~CpuLibrary();

  // `is_constant` says that `b`, or `filters`, is a weight whose values at that address never change.
  // Scratch memory comes from `host`.
  void multiply(Host& host, const TensorInfo& out, const TensorInfo& a, const TensorInfo& b, const TensorInfo* bias,
                bool is_constant);
  void convolve(Host& host, const Convolution& convolution, const TensorInfo& out, const TensorInfo& input,
                const TensorInfo& filters, const TensorInfo* bias, bool is_constant);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace flyback
