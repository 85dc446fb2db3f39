#include "schedule/point_function.h"

#include <algorithm>
#include <map>

#include "ir/kernel_builder.h"
#include "ops/lower.h"
#include "ops/value.h"
#include "schedule/fusion.h"
#include "schedule/stages.h"

namespace flyback {
namespace {

// The function's symbols, as sizes of the graph that calls it.
Expr::Substitution outer_sizes(const Program& function, int given, std::span<const Operand> captured) {
  std::map<int, Expr> values;
  const auto match = [&](const Expr& own, const Expr& outer) {
    const Atom* atom = own.as_atom();
    if (atom != nullptr && atom->kind == AtomKind::Symbol) values.emplace(atom->id, outer);
  };
  for (std::size_t k = 0; k < captured.size(); ++k) {
    const Binding& input = function.inputs[given + k];
    if (const auto* integer = std::get_if<Expr>(&captured[k])) match(input.integer, *integer);
    const auto* tensor = std::get_if<TensorRef>(&captured[k]);
    for (std::size_t dim = 0; tensor != nullptr && dim < tensor->layout.sizes.size(); ++dim) {
      const Layout& own = function.buffers[input.buffer].layout;
      match(own.sizes.at(dim), tensor->layout.sizes[dim]);
      match(own.strides.at(dim), tensor->layout.strides[dim]);
    }
  }
  return [values](const Atom& atom) -> std::optional<Expr> {
    require(values.contains(atom.id), "its function has a size that nothing gives it");
    return values.at(atom.id);
  };
}

}  // namespace

std::optional<Kernel> as_point_function(const AtenGraph& function, int given, std::span<const Operand> captured) {
  require(function.inputs.size() == given + captured.size() && function.outputs.size() == 1,
          "its function has an unexpected signature");
  const Lowered lowered = lower(function);
  if (!lowered.fallbacks.empty()) {
    decline("its function has ", function.nodes[lowered.fallbacks[0].node].op, ": ", lowered.fallbacks[0].reason);
  }
  Program program = make_stages(lowered.graph);
  fuse(program);
  const auto* result = std::get_if<TensorRef>(program.outputs.data());
  if (result != nullptr && program.tasks.empty() && result->buffer == program.inputs[0].buffer) return std::nullopt;
  const Kernel* kernel = program.tasks.size() == 1 ? program.tasks[0].kernel() : nullptr;
  require(result != nullptr && kernel != nullptr && kernel->device == Device::Cuda && kernel->axes.empty() &&
              kernel->writes.size() == 1 && kernel->writes[0].buffer == result->buffer,
          "its function is not arithmetic on single numbers");

  KernelBuilder builder(Device::Cuda, {});
  builder.append(*kernel, outer_sizes(program, given, captured), [&](Instr& instr) -> std::optional<int> {
    if (instr.kind != InstrKind::Load) return std::nullopt;
    const auto input = std::ranges::find(program.inputs, instr.buffer, &Binding::buffer) - program.inputs.begin();
    require(input < std::ssize(program.inputs), "its function is not arithmetic on single numbers");
    if (input < given) return builder.supplied(static_cast<int>(input), instr.storage);
    const auto& tensor = std::get<TensorRef>(captured[input - given]);
    instr.buffer = tensor.buffer;
    instr.index += tensor.layout.offset;
    return std::nullopt;
  });
  Kernel point = std::move(builder).finish();
  point.writes[0].buffer = -1;
  return point;
}

}  // namespace flyback
