#include "ir/dependence.h"

#include <algorithm>

namespace flyback {
namespace {

void add_loaded(const Expr& index, std::vector<int>& inputs) {
  index.for_each_atom([&](const Atom& atom) {
    if (atom.kind == AtomKind::Loaded) inputs.push_back(atom.id);
  });
}

}  // namespace

std::vector<int> inputs_of(const Instr& instr) {
  std::vector<int> inputs = instr.operands;
  add_loaded(instr.index, inputs);
  for (const Expr& condition : instr.guard) add_loaded(condition, inputs);
  return inputs;
}

std::vector<int> inputs_of(const Write& write) {
  std::vector<int> inputs{write.value};
  add_loaded(write.index, inputs);
  return inputs;
}

Dependence::Dependence(const Kernel& kernel) {
  for (std::size_t i = 0; i < kernel.axes.size(); ++i) {
    if (kernel.axes[i].reduced) reduced_ |= axis_bit(static_cast<int>(i));
  }
  for (const Instr& instr : kernel.body) {
    AxisSet varies = axes(instr.index);
    for (const Expr& condition : instr.guard) varies |= axes(condition);
    int deepest = 0;
    for (const int input : inputs_of(instr)) {
      varies |= axes(input);
      deepest = std::max(deepest, depth(input));
    }
    if (instr.kind == InstrKind::Scan) varies |= reduced_;
    if (instr.kind == InstrKind::Reduce) {
      varies &= ~reduced_;
      passes_ = std::max(passes_, ++deepest);
    }
    axes_.push_back(varies);
    depth_.push_back(deepest);
  }
  for (const Write& write : kernel.writes) {
    if (varies_in_pass(write)) passes_ = std::max(passes_, depth(write) + 1);
  }
}

AxisSet Dependence::axes(const Expr& index) const {
  AxisSet varies = 0;
  index.for_each_atom([&](const Atom& atom) {
    if (atom.kind == AtomKind::Axis) varies |= axis_bit(atom.id);
    if (atom.kind == AtomKind::Loaded) varies |= axes(atom.id);
  });
  return varies;
}

int Dependence::depth(const Write& write) const {
  int deepest = 0;
  for (const int input : inputs_of(write)) deepest = std::max(deepest, depth(input));
  return deepest;
}

}  // namespace flyback
