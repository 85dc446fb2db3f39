// The language that lowerings are written in: tensor values with operators and broadcasting.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "ir/builder.h"
#include "support/text.h"

namespace flyback {

// Thrown by a lowering for a case that it does not cover. The op then falls back.
struct Declined : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn]] void decline(const Parts&... reason) {
  throw Declined{concat(reason...)};
}

inline void require(bool covered, const char* otherwise) {
  if (!covered) throw Declined{otherwise};
}

// A node, or a literal that takes its type and shape from the nodes it is combined with.
class Value {
 public:
  Value(double literal = 0) : literal_(literal) {}  // NOLINT(google-explicit-constructor): numbers are values
  Value(GraphBuilder& builder, NodeId id) : builder_(&builder), id_(id) {}

  [[nodiscard]] bool is_literal() const { return builder_ == nullptr; }
  [[nodiscard]] double literal() const { return literal_; }

  [[nodiscard]] GraphBuilder& builder() const { return *builder_; }
  [[nodiscard]] NodeId id() const { return id_; }
  [[nodiscard]] const Node& node() const { return (*builder_)[id_]; }
  [[nodiscard]] DType dtype() const { return node().dtype; }
  [[nodiscard]] const Shape& sizes() const { return node().sizes; }
  [[nodiscard]] const Expr& size(int dim) const { return sizes().at(static_cast<std::size_t>(dim)); }
  [[nodiscard]] int rank() const { return static_cast<int>(sizes().size()); }

  // Another node of the same graph.
  [[nodiscard]] Value with(NodeId id) const { return {*builder_, id}; }

 private:
  GraphBuilder* builder_ = nullptr;
  NodeId id_ = -1;
  double literal_ = 0;
};

using Values = std::vector<Value>;
using Dims = std::vector<int>;

// Operands broadcast and must have one type. Arithmetic and comparisons on bool become bit ops.
Value apply(Op op, std::initializer_list<Value> operands);

inline Value operator-(Value a) { return apply(Op::Neg, {a}); }
inline Value operator~(Value a) { return apply(Op::Not, {a}); }
inline Value operator+(Value a, Value b) { return apply(Op::Add, {a, b}); }
inline Value operator-(Value a, Value b) { return apply(Op::Sub, {a, b}); }
inline Value operator*(Value a, Value b) { return apply(Op::Mul, {a, b}); }
inline Value operator/(Value a, Value b) { return apply(Op::Div, {a, b}); }
inline Value operator&(Value a, Value b) { return apply(Op::And, {a, b}); }
inline Value operator|(Value a, Value b) { return apply(Op::Or, {a, b}); }
inline Value operator^(Value a, Value b) { return apply(Op::Xor, {a, b}); }
inline Value operator<(Value a, Value b) { return apply(Op::Lt, {a, b}); }
inline Value operator<=(Value a, Value b) { return apply(Op::Le, {a, b}); }
inline Value operator>(Value a, Value b) { return b < a; }
inline Value operator>=(Value a, Value b) { return b <= a; }
inline Value eq(Value a, Value b) { return apply(Op::Eq, {a, b}); }
inline Value ne(Value a, Value b) { return apply(Op::Ne, {a, b}); }
inline Value minimum(Value a, Value b) { return apply(Op::Min, {a, b}); }
inline Value maximum(Value a, Value b) { return apply(Op::Max, {a, b}); }
inline Value quotient(Value a, Value b) { return apply(Op::Quotient, {a, b}); }
inline Value where(Value condition, Value a, Value b) { return apply(Op::Where, {condition, a, b}); }
inline Value fma(Value a, Value b, Value c) { return apply(Op::Fma, {a, b, c}); }
inline Value abs(Value x) { return apply(Op::Abs, {x}); }
inline Value exp(Value x) { return apply(Op::Exp, {x}); }
inline Value log(Value x) { return apply(Op::Log, {x}); }
inline Value log1p(Value x) { return apply(Op::Log1p, {x}); }
inline Value sqrt(Value x) { return apply(Op::Sqrt, {x}); }
inline Value rsqrt(Value x) { return apply(Op::Rsqrt, {x}); }
inline Value tanh(Value x) { return apply(Op::Tanh, {x}); }
inline Value square(Value x) { return x * x; }
inline Value sigmoid(Value x) { return quotient(1, 1 + exp(-x)); }
inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }
Value sign(Value x);  // 0 for a NaN

// The type that arithmetic on `dtype` is done in: float32 for the half types.
constexpr DType math_type(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

Value cast(Value x, DType dtype);     // always rounds
Value promote(Value x, DType dtype);  // rounds only where precision is lost
Value widen(Value x);                 // to its math type
Value narrow(Value x, DType dtype);   // from a math type, with no need to round

Value full(Value like, double value, const Shape& sizes);  // with the type and device of `like`
Value number(Value like, const Expr& value);               // 0-d, likewise

Shape common_shape(const Shape& a, const Shape& b);
Value broadcast(Value x, const Shape& sizes);
Value reshape(Value x, const Shape& sizes);
Value permute(Value x, const Dims& order);
Value view(Value x, Shape sizes, std::vector<Expr> at);
Value select(const Expr& condition, Value if_not_negative, Value otherwise);

// A vector, shaped to broadcast along one dim of a tensor.
Value along(Value vector, int dim, int rank);

// `x` at the coordinates `at` where `condition` is not negative, and `otherwise` elsewhere.
Value view_or(Value x, std::vector<Expr> at, const Expr& condition, Value otherwise);

// An expression that is negative where any of these is.
Expr least_margin(const std::vector<Expr>& margins);

Dims dim_range(int begin, int end);
Expr count_over(Value x, const Dims& dims);

// The dims stay, with size 1.
Value reduce(Reduction reduction, Value x, const Dims& dims);
inline Value sum(Value x, const Dims& dims) { return reduce(Reduction::Sum, x, dims); }
inline Value mean(Value x, const Dims& dims) { return sum(x, dims) / number(x, count_over(x, dims)); }

struct Spread {
  Value mean;
  Value squares;  // the sum of the squared distances from the mean
};

// In the math type. Equal values give exactly their own mean, and no squares.
Spread spread_of(Value x, const Dims& dims);

}  // namespace flyback
