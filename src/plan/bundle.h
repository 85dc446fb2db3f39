// What a bundle holds, apart from the bytes of its weights.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace flyback {

// Memory that one or more weights lie in.
struct Storage {
  std::int64_t bytes = 0;
  bool is_state = false;  // plans write to it, so each instance has a copy
};

// A parameter, buffer or constant.
struct Weight {
  std::string name;
  DType dtype = DType::Float32;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  int storage = -1;
  std::int64_t offset = 0;  // in elements
};

// Every call in it has a routine, and every tensor is on its variant's device.
struct BundledPlan {
  Plan plan;
  std::vector<int> weights;  // its last inputs
};

// The model for one instruction set or GPU.
struct Variant {
  Target target;  // a GPU if it has a compute capability
  // A routine names a sub-plan by its place here, and only ever an earlier one.
  std::vector<BundledPlan> plans;
  // The plans for the whole model: the first whose guards hold runs. Any may assume that its inputs are aligned; the
  // last assumes nothing else. A sub-plan assumes nothing at all.
  std::vector<int> entries;
  // For a model on a GPU: copies a tensor between any strides. See codegen/cuda/include/flyback/strided_copy.cuh.
  KernelCode strided_copy;
  int nvrtc_major = 0;  // the CUDA release that built the kernels, whose libraries the runtime prefers
};

struct Bundle {
  std::string producer;  // as "flyback 0.1.0, torch 2.11.0"
  // An entry's first inputs, and all its outputs, by name. Each is a contiguous tensor or an integer. No output shares
  // memory with an input, a weight or another output.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::string signature;  // JSON that says how Python's arguments and results nest; the runtime does not read it
  std::vector<Storage> storages;
  std::vector<Weight> weights;
  std::vector<Variant> variants;

  // In a kernel's bundle every plan is Declared and an entry, and there are no weights. Inputs may be strided or Real,
  // and their dtypes may differ from entry to entry. Each entry either makes the outputs, or takes them as further
  // inputs and returns nothing. `signature` is the kernel's name.
  [[nodiscard]] bool is_kernel() const {
    return !variants.empty() && !variants[0].plans.empty() && variants[0].plans[0].plan.declared.has_value();
  }
};

}  // namespace flyback
