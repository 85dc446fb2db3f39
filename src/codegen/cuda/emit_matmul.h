// The source and the launch of matrix products and their epilogues, whose body is in flyback/matmul.cuh.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/cuda/template_call.h"

namespace flyback {

// Tasks that share a launch, and their kernels specialised.
struct ProductParts {
  std::span<const Task> tasks;
  std::vector<Specialised> epilogues;
};

// A dynamic number of rows gets a kernel for each of these ranges, and the launches of the others have no blocks.
std::vector<Interval> ranges_of_rows(const Task& task);

EmittedTemplate emit_matmul(const ProductParts& parts, Interval rows, const std::string& name, const Program& program,
                            const Specialiser& known, const Target& target, int candidate);

}  // namespace flyback
