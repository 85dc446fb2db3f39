// Cuts a span, at one set of sizes, into the stretches that are worth replaying.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/replay/spans.h"

namespace flyback {

// Its GPU work is queued all at once, so all the memory which that work uses is held from its start to its end.
struct Stretch {
  struct Placement {
    int buffer;
    std::int64_t offset;
  };

  std::size_t begin = 0;  // among the plan's steps
  std::size_t end = 0;
  std::vector<std::size_t> before;  // the steps that get memory which outlives it, or reserve random numbers
  std::vector<std::size_t> work;    // the GPU steps that are not empty
  std::vector<int> released;        // the buffers from before it that it is the last to use
  std::vector<Placement> placed;    // the buffers that live and die within it, in its arena
  std::int64_t arena_bytes = 0;
};

using SizeOf = std::function<std::int64_t(const Expr&)>;

// In order. The steps between them run one by one.
std::vector<Stretch> find_stretches(const Plan& plan, const Span& span, const SizeOf& size_of);

// For explain: a line for each stretch at the sizes that the plan was traced with, or one that says why there is none.
// It is empty for a plan with no work on a GPU.
std::vector<std::string> describe_stretches(const Plan& plan);

}  // namespace flyback
