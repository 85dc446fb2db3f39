// What `flyback inspect` says of a bundle.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bundle/file.h"

namespace flyback {

// A model's inputs, outputs, guards, targets, kernels and memory, or a kernel's variants, as lines that are safe to
// print on a terminal.
std::string describe(const BundleFile& file);

// Any of "OpenMP", "oneDNN", "cuBLASLt" and "cuDNN", in that order.
std::vector<std::string> libraries_of(const Variant& variant);

// The most that the plan's allocations and its calls' results hold at once, at the traced sizes. It counts the outputs,
// but not the inputs or what a sub-plan holds while it runs.
std::int64_t planned_bytes(const Plan& plan);

}  // namespace flyback
