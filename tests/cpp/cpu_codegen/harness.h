// Builds a kernel from its text for each instruction set, runs it, and compares it with the interpreter.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "codegen/emit.h"
#include "plan/plan.h"

namespace flyback {

using Symbols = std::vector<std::int64_t>;  // by id

// Pointers for the buffers and sizes for the symbols that a kernel names.
Specialisation parameters_of(const Kernel& kernel);

// Those that this processor runs.
std::vector<CpuIsa> runnable_isas();

class BuiltKernel {
 public:
  BuiltKernel(const Kernel& kernel, CpuIsa isa);

  // Does all the work, `batch` items to a call, or in one call if that is 0.
  CpuStatus run(const std::vector<void*>& buffers, const Symbols& symbols = {}, std::int64_t batch = 0) const;

  [[nodiscard]] const Emitted& emitted() const { return emitted_; }

 private:
  Specialisation parameters_;
  Emitted emitted_;
  CpuEntry* entry_ = nullptr;
};

struct Trial {
  std::string schedule;  // what the AVX2 schedule must start with
  std::vector<Symbols> sizes = {{}};
  double tolerance = 0;                             // for floats, relative to 1 + |expected|; 0 asks for the same bits
  std::map<int, std::vector<double>> choices = {};  // by buffer: values to draw from, in place of ordinary ones
  CpuStatus status = CpuStatus::Ok;
};

// Each buffer ends at a page that cannot be touched. The results must not depend on how the items are batched.
void expect_as_interpreted(const std::string& text, const Trial& trial);

}  // namespace flyback
