#include "schedule/data_bound.h"

#include <algorithm>

namespace flyback {
namespace {

// Given that the buffers which the kernel only reads hold 1 throughout.
bool is_zero_or_one(const Kernel& kernel, int value) {
  const Instr& instr = kernel.body[value];
  const auto operand = [&](int number) { return is_zero_or_one(kernel, instr.operands[number]); };
  switch (instr.kind) {
    case InstrKind::Constant: return instr.value == Scalar(std::int64_t{0}) || instr.value == Scalar(std::int64_t{1});
    case InstrKind::Load: return std::ranges::count(kernel.writes, instr.buffer, &Write::buffer) == 0;
    case InstrKind::Convert:
    case InstrKind::Round:
    case InstrKind::CheckIndex: return operand(0);
    case InstrKind::Apply: return instr.op == Op::Where && operand(1) && operand(2);
    default: return false;
  }
}

bool is_data_bound(const Kernel& kernel) {
  const auto may_fail = [&](const Instr& instr) {
    return instr.kind == InstrKind::CheckIndex &&
           (instr.index.hint() < 2 || !is_zero_or_one(kernel, instr.operands[0]));
  };
  const auto scatters = [](const Write& write) {
    bool found = false;
    write.index.for_each_atom([&](const Atom& atom) { found |= atom.kind == AtomKind::Loaded; });
    return found;
  };
  return std::ranges::any_of(kernel.body, may_fail) || std::ranges::any_of(kernel.writes, scatters);
}

}  // namespace

std::vector<int> data_bound_nodes(const Program& program) {
  std::vector<int> nodes;
  for (const Task& task : program.tasks) {
    const bool has_groups = !task.products.empty() && task.products[0].group_ends;
    if (!has_groups && (task.kernel() == nullptr || !is_data_bound(*task.kernel()))) continue;
    nodes.insert(nodes.end(), task.origins.begin(), task.origins.end());
  }
  sort_distinct(nodes);
  return nodes;
}

}  // namespace flyback
