// Runs a graph through the scheduling passes, and holds the program after each to the graph's own interpreter.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "schedule/memory.h"

namespace flyback {

struct Scheduled {
  std::size_t staged_tasks = 0;
  Program program;
  std::vector<MemorySteps> memory;

  [[nodiscard]] int kernels() const;
  [[nodiscard]] int launches() const;
  [[nodiscard]] std::vector<std::string> refusals() const;

  template <class Kind>
  [[nodiscard]] int steps() const {
    int count = 0;
    for (const MemorySteps& around : memory) {
      for (const Step& step : around.before) count += std::holds_alternative<Kind>(step) ? 1 : 0;
    }
    return count;
  }
};

// Inputs hold small integers, which are not negative in an i64 input; the types in memory are f32 and i64. Each entry
// of `runs` gives the symbols for one run. The host call "negate" gives a new tensor, and "alias" its operand.
Scheduled check_passes(const Graph& graph, const std::vector<std::vector<std::int64_t>>& runs = {{}});
Scheduled check_passes(std::string_view graph, const std::vector<std::vector<std::int64_t>>& runs = {{}});

// The bytes of each parameter, as a GPU kernel's source declares it.
std::vector<int> declared_bytes(const std::string& source, const std::string& name);

}  // namespace flyback
