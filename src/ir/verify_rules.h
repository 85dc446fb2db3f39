// The rules that the verifiers of both IRs share.
#pragma once

#include <algorithm>
#include <span>

#include "ir/op.h"
#include "plan/expr.h"

namespace flyback {

// PyTorch may spell one size in two ways, so hints settle what forms do not.
inline bool same_size(const Expr& a, const Expr& b) { return a == b || a.hint() == b.hint(); }

inline bool same_shape(std::span<const Expr> a, std::span<const Expr> b) { return std::ranges::equal(a, b, same_size); }

inline bool is_extent(const Expr& e) { return e.is_size() && (!e.is_constant() || e.constant() >= 0); }

inline bool is_representable(const Scalar& value, DType dtype) { return same_bits(convert(value, dtype), value); }

// What is wrong with `op` giving `result` from as many operands as it takes, whose types `type_of` gives; or null.
template <class TypeOf>
const char* op_type_fault(Op op, DType result, TypeOf type_of) {
  const OpInfo& about = info(op);
  const int first = op == Op::Where ? 1 : 0;
  const DType type = type_of(first);
  if (op == Op::Where && type_of(0) != DType::Bool) return "the condition is not bool";
  for (int k = first + 1; k < about.arity; ++k) {
    if (type_of(k) != type) return "the operands differ in type";
  }
  if (!accepts(about.domain, type)) return "the operands' type is outside the op's domain";
  return result == (about.gives_bool ? DType::Bool : type) ? nullptr : "the result has the wrong type";
}

inline const char* reduction_type_fault(Reduction kind, bool scans, DType result, DType operand) {
  if (!accepts(Domain::Number, operand)) return "a reduction takes numbers";
  if (scans && gives_position(kind)) return "an arg reduction cannot be scanned";
  if (kind == Reduction::LogSumExp && !(scans && is_float(operand))) return "logsumexp is only for a scan of floats";
  return result == (gives_position(kind) ? DType::Int64 : operand) ? nullptr : "the result has the wrong type";
}

constexpr const char* accumulation_fault(Reduction kind, DType dtype) {
  if (!is_single_op(kind)) return "only sum, prod, min and max accumulate";
  return bytes_of(dtype) >= 4 ? nullptr : "only 32- and 64-bit types accumulate";
}

}  // namespace flyback
