// Lowers calls of users' Triton kernels.
//
// PyTorch's node clones each tensor that the kernel writes. Here the kernel works in place on a Store of the whole
// root, which elide_copies saves where the old value is dead.
#pragma once

#include <unordered_map>
#include <unordered_set>

#include "ops/tensors.h"

namespace flyback {

class UserKernels {
 public:
  explicit UserKernels(Tensors& tensors);

  // It may decline.
  void lower(int position);

  // Lowers a node that only puts a view that a kernel wrote back into its base, where it lies already. False for any
  // other node.
  bool lower_write_back(const AtenNode& node);

 private:
  // What a kernel found in the memory that it changed.
  struct Before {
    int root = -1;
    NodeId contents = -1;
  };

  void require_launchable(const UserKernel& kernel) const;
  NodeId working_copy(int value);
  TensorRef in_place(int value);

  Tensors& tensors_;
  std::unordered_set<int> uninitialised_;      // the results of torch.empty and its like
  std::unordered_map<NodeId, Before> before_;  // by Result
};

}  // namespace flyback
