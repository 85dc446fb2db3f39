// The Python object that compiles an AtenGraph, runs it and says what it became.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

namespace flyback {

struct BuildCounts {
  std::int64_t kernels_built = 0;
  std::int64_t cache_hits = 0;
};

// Over every graph that this process has compiled.
BuildCounts build_counts();

// Adds the class CompiledGraph.
void bind_compiled_graph(nanobind::module_& module);

}  // namespace flyback
