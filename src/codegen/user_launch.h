// Turns a call of a user's Triton kernel into a launch.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "schedule/specialise.h"
#include "triton/link.h"
#include "triton/user_kernel.h"

namespace flyback {

// None of a kernel's configs builds and fits the target, so its node has to be left to PyTorch.
struct UnlaunchableKernel : std::runtime_error {
  UnlaunchableKernel(int position, const std::string& reason) : std::runtime_error(reason), node(position) {}
  int node;
};

struct UserLaunch {
  LinkedTriton linked;
  std::string description;
};

// Takes the first config that builds and fits. Scratch memory is added to `buffers`.
UserLaunch link_user_kernel(const UserKernel& kernel, const HostCall& call, const Specialiser& specialiser,
                            const Target& target, std::vector<Buffer>& buffers);

}  // namespace flyback
