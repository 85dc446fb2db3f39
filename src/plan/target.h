// A plain description of the machine that code is made for.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace flyback {

// A plan uses the CPU and at most one GPU. Tensors elsewhere are only ever passed between host calls.
enum class Device : std::uint8_t { Cpu, Cuda, Other };

enum class CpuIsa : std::uint8_t { Portable, Avx2, Avx512 };

struct Target {
  CpuIsa isa = CpuIsa::Portable;
  int compute_capability = 0;  // 90 for sm_90; 0 if there is no GPU
  int multiprocessors = 132;   // steers schedules only: a kernel is right on any number
};

std::string to_string(Device device);  // "cpu", "cuda", "other"
std::string to_string(CpuIsa isa);     // "portable", "avx2", "avx512"

// The widest instruction set that this processor runs.
CpuIsa host_isa();

// Reads "cpu" (this processor), "cpu-portable", "cpu-avx2", "cpu-avx512" or a GPU such as "sm_90".
// Anything else, a GPU older than sm_80 included, is an InputError that says what is accepted.
Target parse_target(std::string_view name);

}  // namespace flyback
