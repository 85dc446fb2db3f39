// The Triton back end: from specialised kernels to a module and a call of it.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "schedule/specialise.h"
#include "triton/link.h"
#include "triton/toolchain.h"

namespace flyback {

struct EmittedTriton {
  TritonSource source;
  TritonCall call;  // in the plan's buffers and symbols: an argument for each formal, and any number that are a Reach
  std::string schedule;
};

// Why Triton cannot express the kernel; null if it can.
const char* triton_obstacle(const Kernel& kernel);

EmittedTriton emit_triton(const Specialised& kernel, const std::string& name, const Target& target, int candidate = 0);

// For what as_sum_of_products gives.
EmittedTriton emit_triton_product(const Specialised& kernel, const std::string& name, const Target& target,
                                  TritonToolchain::Descriptors descriptors, int candidate = 0);

struct TritonCombo {
  std::vector<int> parts;  // which of those given
  EmittedTriton emitted;
};

// More than one where the parts would need too many parameters. `name_of` names a function after the parts it serves.
using ComboNamer = std::function<std::string(const std::string& stem, const std::vector<int>& parts)>;
std::vector<TritonCombo> emit_triton_combos(const std::vector<Specialised>& parts, const ComboNamer& name_of,
                                            const Target& target);

}  // namespace flyback
