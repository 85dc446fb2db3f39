// From ATen to the graph IR.
#pragma once

#include <string>
#include <vector>

#include "ir/graph.h"
#include "ops/aten.h"
#include "ops/templates.h"

namespace flyback {

struct Fallback {
  int node = -1;
  std::string reason;
};

struct Lowered {
  Graph graph;
  std::vector<Fallback> fallbacks;
  int multiprocessors_symbol = -1;  // as in a Plan
};

// An op with no lowering, or whose lowering declines, becomes a host call. Only random ops and templates heed
// the last three arguments.
Lowered lower(const AtenGraph& aten, const Facts& facts = {}, const Target& target = {},
              Templates templates = Templates::Never);

}  // namespace flyback
