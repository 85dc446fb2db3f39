// How a kernel's points are dealt to Triton's programs. Triton itself deals a program's block to its threads.
#pragma once

#include <map>
#include <string>

#include "schedule/epilogues.h"

namespace flyback {

// A block lies `down` one axis and `across` another, and either may be missing. A program is at one point of the rest.
struct TritonSchedule {
  enum class Form : std::uint8_t {
    Pointwise,  // one axis
    Tiles,      // pointwise, with an access that is contiguous down the block
    Rows,       // across is the reduced axis, and memory runs along it
    Columns,    // across is the reduced axis, and memory runs down
    Product,    // see as_sum_of_products. Programs take tiles in turn, and go along the reduced axis by `depth`
  };
  Form form = Form::Pointwise;
  Kernel kernel;  // with its axes flattened to suit the form
  int down_axis = -1;
  int across_axis = -1;
  int down = 1;  // these are powers of 2
  int across = 1;
  int depth = 1;
  int warps = 4;
  int stages = 1;
  bool resident = false;  // one block covers the reduced axis, so no pass reads memory again
  Expr programs = 1;

  [[nodiscard]] Expr blocks_along(int axis) const;
};

inline constexpr int kComboWarps = 4;

// Candidates are as for schedule_for_cuda.
TritonSchedule schedule_for_triton(const Kernel& kernel, const Target& target, int candidate = 0);
TritonSchedule schedule_as_triton_part(const Kernel& kernel, const Target& target);
TritonSchedule schedule_triton_product(const Kernel& kernel, const Target& target, int candidate = 0);

ProductRules triton_rules(const Program& program);

// A task's one product and its epilogue as one kernel, whose axes are the rows, the columns and the contracted one.
Kernel as_sum_of_products(const Task& task, DType dtype);

// Each sum(square(x - mean(x))), by the mean's Sum, where x leaves the spare bits that Welford's one pass needs.
std::map<int, int> spreads_of(const Kernel& kernel);

std::string to_string(const TritonSchedule& schedule);

}  // namespace flyback
