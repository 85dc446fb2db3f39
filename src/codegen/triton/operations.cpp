#include "codegen/triton/operations.h"

#include <algorithm>

namespace flyback::triton {
namespace {

const char* sign_of(Op op, DType type) {
  switch (op) {
    case Op::Add: return "+";
    case Op::Sub: return "-";
    case Op::Mul: return "*";
    case Op::Div: return type == DType::Float64 ? "/" : nullptr;  // Triton's division of float32 is approximate
    case Op::Quotient: return "/";
    case Op::And: return "&";
    case Op::Or: return "|";
    case Op::Xor: return "^";
    case Op::Eq: return "==";
    case Op::Ne: return "!=";
    case Op::Lt: return "<";
    case Op::Le: return "<=";
    default: return nullptr;
  }
}

std::string function_of(Op op, DType type) {
  switch (op) {
    case Op::Abs:
    case Op::Fma:
    case Op::Where: return concat("tl.", op);
    case Op::Neg:
    case Op::SignBit:
    case Op::Shl:
    case Op::Shr: return concat("fb.", op);
    case Op::Min: return is_float(type) ? "fb.minimum" : "tl.minimum";
    case Op::Max: return is_float(type) ? "fb.maximum" : "tl.maximum";
    case Op::Div: return is_float(type) ? "tl.div_rn" : "fb.div";
    case Op::Rem: return is_float(type) ? "libdevice.fmod" : "fb.rem";
    case Op::Sqrt: return type == DType::Float32 ? "tl.sqrt_rn" : "libdevice.sqrt";
    case Op::CopySign: return "libdevice.copysign";
    default: return concat("libdevice.", op);
  }
}

// Whether an operand may be a bare number, which takes its type from the others.
bool takes_bare(Op op, DType type, std::size_t position) {
  if (sign_of(op, type) != nullptr || op == Op::Where) return true;
  if (op == Op::Min || op == Op::Max) return position == 1 || !is_float(type);
  return type == DType::Float32;
}

Code application(const Kernel& kernel, const Instr& instr, const std::function<Code(int)>& value) {
  const DType type = kernel.body[instr.operands.back()].type;
  const auto is_constant = [&](int id) { return kernel.body[id].kind == InstrKind::Constant; };
  const bool has_typed =
      !std::all_of(instr.operands.begin() + (instr.op == Op::Where), instr.operands.end(), is_constant);
  std::vector<Code> x;
  for (const int id : instr.operands) {
    const bool is_bare = is_constant(id) && has_typed && takes_bare(instr.op, type, x.size());
    x.push_back(is_bare ? bare_literal(kernel.body[id].value, kernel.body[id].type) : value(id));
  }
  if (!is_float(type) && (instr.op == Op::Neg || instr.op == Op::Sub)) {
    // fb.minus says why coordinates are not subtracted.
    const bool may_ascend = x.back().dims != 0 && std::ranges::count(kernel.body, InstrKind::Index, &Instr::kind) > 0;
    if (instr.op == Op::Neg) return may_ascend ? call("fb.minus", x) : negated(x[0]);
    if (may_ascend) return infix(x[0], "+", call("fb.minus", {x[1]}));
  }
  if (instr.op == Op::Not) return type == DType::Bool ? infix(x[0], "==", {"0"}) : infix(x[0], "^", {"-1"});
  return x.size() == 2 ? binary(instr.op, type, x[0], x[1]) : call(function_of(instr.op, type), x);
}

}  // namespace

Code binary(Op op, DType type, const Code& left, const Code& right) {
  const char* sign = sign_of(op, type);
  return sign != nullptr ? infix(left, sign, right) : call(function_of(op, type), {left, right});
}

Code operation(const Kernel& kernel, const Instr& instr, const std::function<Code(int)>& value) {
  if (instr.kind == InstrKind::Apply) return application(kernel, instr, value);
  const Code x = value(instr.operands[0]);
  if (instr.kind == InstrKind::Round) return cast(cast(x, instr.storage), instr.type);
  return instr.type == DType::Bool ? infix(x, "!=", {"0"}) : cast(x, instr.type);
}

}  // namespace flyback::triton
