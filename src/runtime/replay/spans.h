// The parts of a plan in which the host has nothing to do but to queue GPU work.
#pragma once

#include <cstddef>
#include <vector>

#include "plan/plan.h"

namespace flyback {

// With fewer launches and library calls, a graph's own launch takes most of what it saves.
inline constexpr std::size_t kFewestReplayedSteps = 6;

struct Span {
  std::size_t begin = 0;  // among the plan's steps
  std::size_t end = 0;
  std::size_t gpu_steps = 0;
  // Those that its memory, grids and libraries' problems depend on. They are known when it begins. Any other symbol is
  // only a kernel's argument or an offset.
  std::vector<int> symbols;
};

// Those with enough GPU steps, in order.
std::vector<Span> find_spans(const Plan& plan);

// Whether it is a launch, a product or a convolution on the GPU.
bool is_gpu_step(const Plan& plan, const Step& step);
// The operands and result of a product or of a convolution on the GPU, the result first. Empty for any other step.
std::vector<TensorRef> library_tensors(const Plan& plan, const Step& step);
// The buffer that the step gets new memory for, or -1.
int allocated_buffer(const Plan& plan, const Step& step);

// Adds those that `symbols` lacks.
void collect_symbols(const Expr& size, std::vector<int>& symbols);

}  // namespace flyback
