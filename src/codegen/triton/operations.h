// The loop IR's scalar operations in Triton.
#pragma once

#include <functional>

#include "codegen/triton/python_text.h"
#include "ir/loop.h"

namespace flyback::triton {

// An Apply, Convert or Round. `value` spells an operand, and a constant with its type.
Code operation(const Kernel& kernel, const Instr& instr, const std::function<Code(int)>& value);

// `op` on two values of `type`, of which the second may be a bare number.
Code binary(Op op, DType type, const Code& left, const Code& right);

}  // namespace flyback::triton
