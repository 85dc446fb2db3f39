// The functions of GCC's OpenMP runtime that a compiler would call for a parallel region.
#pragma once

namespace flyback {

struct OpenMp {
  // A team of 0 has the calling thread's usual size.
  void (*parallel)(void (*body)(void*), void* context, unsigned team, unsigned flags) = nullptr;
  int (*get_max_threads)() = nullptr;
  void (*set_num_threads)(int threads) = nullptr;
  int (*get_num_threads)() = nullptr;
  int (*get_thread_num)() = nullptr;
  int (*in_parallel)() = nullptr;

  // How many threads parallel work that starts here would get.
  [[nodiscard]] int threads() const { return in_parallel() != 0 ? 1 : get_max_threads(); }
};

// The library, opened on first use: PyTorch's copy if the process has it. A missing one is a ToolchainError.
const OpenMp& openmp();

}  // namespace flyback
