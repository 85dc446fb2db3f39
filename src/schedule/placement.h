// Decides which values of a graph get a buffer, and which are computed afresh inside each user.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace flyback {

enum class Placement : std::uint8_t {
  Dead,
  Inlined,
  Staged,  // in memory already, or given a kernel and a buffer of its own, which fusion may later save
};

// By node.
std::vector<Placement> place_values(const Graph& graph);

}  // namespace flyback
