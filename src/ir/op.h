// The scalar operations that both IRs share, described once.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "plan/dtype.h"

namespace flyback {

// Operands have one type, apart from Where's condition. Floats follow IEEE 754 and C's <math.h>, and are never
// contracted or reassociated. Integers wrap.
// clang-format off
enum class Op : std::uint8_t {
  Neg, Abs,
  Not,  // bitwise; logical on bool
  Sqrt, Rsqrt, Exp, Exp2, Expm1, Log, Log2, Log10, Log1p,
  Sin, Cos, Tan, Asin, Acos, Atan, Sinh, Cosh, Tanh, Asinh, Acosh, Atanh, Erf, Erfc, Lgamma,
  TanhPlusOne,  // quicker than its parts, and only in the epilogues of Hopper's products
  J0, J1, Y0, Y1,  // Bessel functions, as in POSIX
  Floor, Ceil, Trunc,
  Rint,  // ties to even
  SignBit,
  Add, Sub, Mul,
  Div,       // integers truncate; the lowest value over -1 wraps; over 0 is an error on the CPU and unspecified on a GPU
  Rem,       // takes the dividend's sign, like fmod; integers as for Div
  Quotient,  // Div to within 2 units in the last place, for use inside ops such as sigmoid
  Pow, Atan2, Hypot, CopySign,
  Min, Max,  // a NaN wins
  And, Or, Xor,
  Shl, Shr,  // a count that is negative or not below the width gives 0, or the sign for Shr
  Eq, Ne, Lt, Le,
  Where, Fma,
};
// clang-format on

enum class Domain : std::uint8_t { Float, Integer, Number, Bits /* integers and bool */, Any };

struct OpInfo {
  std::string_view name;  // in the text forms, and of the function in each back end's header
  int arity;
  Domain domain;
  int cost;                       // roughly, in instructions
  bool gives_bool = false;        // otherwise it gives its operands' type
  bool is_discontinuous = false;  // half-precision operands are rounded first, since a small change flips the result
};

inline constexpr std::array<OpInfo, 60> kOps{{
    {"neg", 1, Domain::Number, 1},
    {"abs", 1, Domain::Number, 1},
    {"bit_not", 1, Domain::Bits, 1},
    {"sqrt", 1, Domain::Float, 4},
    {"rsqrt", 1, Domain::Float, 4},
    {"exp", 1, Domain::Float, 8},
    {"exp2", 1, Domain::Float, 8},
    {"expm1", 1, Domain::Float, 20},
    {"log", 1, Domain::Float, 16},
    {"log2", 1, Domain::Float, 16},
    {"log10", 1, Domain::Float, 16},
    {"log1p", 1, Domain::Float, 20},
    {"sin", 1, Domain::Float, 30},
    {"cos", 1, Domain::Float, 30},
    {"tan", 1, Domain::Float, 30},
    {"asin", 1, Domain::Float, 30},
    {"acos", 1, Domain::Float, 30},
    {"atan", 1, Domain::Float, 30},
    {"sinh", 1, Domain::Float, 30},
    {"cosh", 1, Domain::Float, 30},
    {"tanh", 1, Domain::Float, 16},
    {"asinh", 1, Domain::Float, 30},
    {"acosh", 1, Domain::Float, 30},
    {"atanh", 1, Domain::Float, 30},
    {"erf", 1, Domain::Float, 20},
    {"erfc", 1, Domain::Float, 30},
    {"lgamma", 1, Domain::Float, 60},
    {"tanh_plus_one", 1, Domain::Float, 5},
    {"j0", 1, Domain::Float, 100},
    {"j1", 1, Domain::Float, 100},
    {"y0", 1, Domain::Float, 100},
    {"y1", 1, Domain::Float, 100},
    {"floor", 1, Domain::Float, 1, false, true},
    {"ceil", 1, Domain::Float, 1, false, true},
    {"trunc", 1, Domain::Float, 1, false, true},
    {"rint", 1, Domain::Float, 1, false, true},
    {"sign_bit", 1, Domain::Float, 1, true},
    {"add", 2, Domain::Number, 1},
    {"sub", 2, Domain::Number, 1},
    {"mul", 2, Domain::Number, 1},
    {"div", 2, Domain::Number, 6},
    {"rem", 2, Domain::Number, 30, false, true},
    {"quotient", 2, Domain::Float, 3},
    {"pow", 2, Domain::Float, 50},
    {"atan2", 2, Domain::Float, 40},
    {"hypot", 2, Domain::Float, 30},
    {"copy_sign", 2, Domain::Float, 1},
    {"min", 2, Domain::Number, 1},
    {"max", 2, Domain::Number, 1},
    {"bit_and", 2, Domain::Bits, 1},
    {"bit_or", 2, Domain::Bits, 1},
    {"bit_xor", 2, Domain::Bits, 1},
    {"shl", 2, Domain::Integer, 2},
    {"shr", 2, Domain::Integer, 2},
    {"eq", 2, Domain::Number, 1, true, true},
    {"ne", 2, Domain::Number, 1, true, true},
    {"lt", 2, Domain::Number, 1, true, true},
    {"le", 2, Domain::Number, 1, true, true},
    {"where", 3, Domain::Any, 1},
    {"fma", 3, Domain::Float, 1},
}};
static_assert(kOps.size() == static_cast<std::size_t>(Op::Fma) + 1);

constexpr const OpInfo& info(Op op) { return kOps[static_cast<std::size_t>(op)]; }
inline std::string to_string(Op op) { return std::string(info(op).name); }

constexpr bool accepts(Domain domain, DType dtype) {
  switch (domain) {
    case Domain::Float: return is_float(dtype);
    case Domain::Integer: return is_integer(dtype);
    case Domain::Number: return is_float(dtype) || is_integer(dtype);
    case Domain::Bits: return is_integer(dtype) || dtype == DType::Bool;
    case Domain::Any: return dtype != DType::Other;
  }
  return false;
}

// Reductions take numbers, never bool. In all but Sum and Prod a NaN wins. The Arg forms give an i64 position, the
// lowest among ties, and only they cannot be scanned. LogSumExp takes floats, and can only be scanned.
enum class Reduction : std::uint8_t { Sum, Prod, Min, Max, ArgMin, ArgMax, LogSumExp };

inline constexpr std::array<std::string_view, 7> kReductions{"sum",    "prod",   "min",      "max",
                                                             "argmin", "argmax", "logsumexp"};
inline std::string to_string(Reduction kind) { return std::string(kReductions[static_cast<std::size_t>(kind)]); }
constexpr bool gives_position(Reduction kind) { return kind == Reduction::ArgMin || kind == Reduction::ArgMax; }

// The reductions that are one op, and so can accumulate in memory.
constexpr bool is_single_op(Reduction kind) { return kind <= Reduction::Max; }
constexpr Op op_of(Reduction kind) {
  return std::array{Op::Add, Op::Mul, Op::Min, Op::Max}.at(static_cast<std::size_t>(kind));
}

// A double for the float types, an integer for the rest; always exactly representable in its type.
using Scalar = std::variant<std::int64_t, double>;

// `value` as PyTorch converts it to `dtype`: rounded, wrapped, truncated, or tested against zero.
Scalar convert(Scalar value, DType dtype);

// The operand that leaves a reduction over `dtype` unchanged.
Scalar identity(Reduction kind, DType dtype);

// Tells -0.0 from 0.0, and finds a NaN equal to itself.
bool same_bits(const Scalar& a, const Scalar& b);

}  // namespace flyback
