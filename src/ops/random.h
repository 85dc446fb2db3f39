// Random numbers on a GPU, drawn from the places in the generator's stream that eager would use.
#pragma once

#include <string_view>
#include <vector>

#include "ir/builder.h"
#include "ops/aten.h"

namespace flyback {

// The ops that may be lowered to draws. Each gives new tensors, and keeps no hold on them.
bool is_random_op(std::string_view op);
bool has_random_ops_on_gpu(const AtenGraph& aten);

// A run of draws shares one ReserveRandom call. That comes at the start of the graph, or straight after the last call
// that may draw too, where it parts no kernels that could otherwise be joined.
class RandomStream {
 public:
  RandomStream(const AtenGraph& aten, const Facts& facts, const Target& target, GraphBuilder& builder);

  [[nodiscard]] const Facts& facts() const { return facts_; }

  // Before the first node, and after each host call.
  void start_run();
  void note_host_call(const AtenNode& node, bool is_library);

  // The most threads that eager's grids have. Declines if kernels may not draw.
  Expr threads();
  // Points `draw` at the next `increment` words of each subsequence. The lowering must not decline after this.
  void reserve(Draw& draw, const Expr& increment);

  // Fills in the calls of the finished graph, and returns the symbol for the GPU's multiprocessors, or -1.
  int finish(Graph& graph) const;

 private:
  struct Run {
    NodeId call = -1;
    int first_op = -1;  // until it is set, the run has no draws
    Draw start = {};
    Expr length = 0;
  };

  const AtenGraph& aten_;
  const Facts& facts_;
  const Target& target_;
  GraphBuilder& builder_;
  bool is_needed_;
  int symbol_count_;
  int multiprocessors_symbol_ = -1;
  std::vector<Run> runs_;
};

}  // namespace flyback
