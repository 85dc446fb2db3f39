// The route from a model's ATen graphs to the variants of a bundle.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ops/aten.h"
#include "plan/bundle.h"
#include "triton/toolchain.h"

namespace flyback {

// Beside ATen's ops, its nodes may be:
//   higher_order.cond (predicate, graph if true, graph if false, operands)
//   higher_order.while_loop (condition's graph, body's graph, operands)
//   flyback.require (margin, message, integers)
struct ExportedGraph {
  AtenGraph aten;
  std::vector<int> weights;  // its last inputs
};

// An op that only PyTorch can run.
struct RefusedOp {
  int graph = -1;
  int node = -1;
  std::string reason;
};

// A bundle for "cpu" has a variant for each instruction set that is worth one. Other names are as for parse_target.
std::vector<Target> export_targets(const std::vector<std::string>& names);

// Adds a variant for each target. A graph names only earlier ones, and the last is the model. If any op is refused,
// nothing is added. `triton` is as in CompileOptions.
std::vector<RefusedOp> add_variants(Bundle& bundle, const std::vector<ExportedGraph>& graphs,
                                    const std::vector<Target>& targets,
                                    const std::shared_ptr<const TritonToolchain>& triton = {});

}  // namespace flyback
