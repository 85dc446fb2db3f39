// From ATen to the graph IR.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "ops/aten.h"

namespace flyback {

struct Fallback {
  int node = -1;
  std::string reason;
};

struct Lowered {
  Graph graph;
  std::vector<Fallback> fallbacks;
};

// An op with no lowering, or whose lowering declines, becomes a host call.
Lowered lower(const AtenGraph& aten);

}  // namespace flyback
