// Prints illegal kernels too, since those are the ones that people need to read.
#include "ir/kernel_syntax.h"
#include "ir/loop.h"
#include "ir/text_writer.h"
#include "support/text.h"

namespace flyback {
namespace {

std::string definition(const Instr& instr) {
  const std::string_view name = kInstrKinds[static_cast<std::size_t>(instr.kind)];
  const std::string operands = join(instr.operands, ",", [](int id) { return concat(" v", id); });
  switch (instr.kind) {
    case InstrKind::Constant: return concat(name, ' ', scalar_text(instr.value, instr.type));
    case InstrKind::Index: return concat(name, ' ', instr.index);
    case InstrKind::Test: return concat(name, ' ', instr.index, " >= 0");
    case InstrKind::Random: return concat(name, ' ', instr.draw ? to_string(*instr.draw) : "", " at ", instr.index);
    case InstrKind::Supplied:
      return concat(name, ' ', instr.storage, ' ', scalar_text(instr.value, DType::Int64), " at ", instr.index);
    case InstrKind::Load:
      return concat(name, instr.storage == instr.type ? "" : concat(' ', instr.storage), " b", instr.buffer, '[',
                    instr.index, ']');
    case InstrKind::Apply: return concat(instr.op, operands);
    case InstrKind::Round: return concat(name, ' ', instr.storage, operands);
    case InstrKind::CheckIndex: return concat(name, operands, " below ", instr.index, instr.wraps ? " wraps" : "");
    case InstrKind::Reduce:
    case InstrKind::Scan:
      return concat(name, ' ', instr.reduction, operands,
                    gives_position(instr.reduction) ? concat(" at ", instr.index) : "");
    case InstrKind::Convert:
    case InstrKind::CheckDivisor: break;
  }
  return concat(name, operands);
}

}  // namespace

std::string to_string(const Kernel& kernel) {
  SymbolDeclarations symbols;
  std::string text;
  for (int id = 0; const Axis& axis : kernel.axes) {
    symbols.add(axis.extent);
    text += concat('i', id++, " < ", axis.extent, axis.reduced ? " reduced\n" : "\n");
  }
  for (int id = 0; const Instr& instr : kernel.body) {
    symbols.add(instr.index);
    if (instr.draw) symbols.add(*instr.draw);
    text += concat('v', id++, ": ", instr.type, " = ", definition(instr));
    for (std::string_view separator = " if "; const Expr& condition : instr.guard) {
      symbols.add(condition);
      text += concat(separator, condition, " >= 0");
      separator = ", ";
    }
    text += '\n';
  }
  for (const Write& write : kernel.writes) {
    symbols.add(write.index);
    text += concat("write ", write.storage, " b", write.buffer, '[', write.index, "] ",
                   write.accumulates ? kAccumulations[static_cast<std::size_t>(write.reduction)] : "", "= v",
                   write.value, write.pieces > 0 ? concat(" summed in ", write.pieces, " pieces\n") : "\n");
  }
  return concat("kernel ", kernel.device, '\n', symbols.text(), text);
}

}  // namespace flyback
