#include "ops/value.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

std::optional<Value> as_bit_op(Op op, Value a, Value b) {
  switch (op) {
    case Op::Add:
    case Op::Max: return a | b;
    case Op::Mul:
    case Op::Min: return a & b;
    case Op::Eq: return ~(a ^ b);
    case Op::Ne: return a ^ b;
    case Op::Lt: return ~a & b;
    case Op::Le: return ~a | b;
    default: return std::nullopt;
  }
}

Expr common_size(const Expr& a, const Expr& b) {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  require(!a.is_constant() || !b.is_constant(), "its operands' shapes do not broadcast");
  if (a == 0 || proves_le(2, a)) return a;
  if (b == 0 || proves_le(2, b)) return b;
  require(proves_le(1, a) && proves_le(1, b), "it broadcasts sizes that may be 0 or 1");
  return max(a, b);
}

}  // namespace

Value apply(Op op, std::initializer_list<Value> operands) {
  const Value* first = operands.begin() + (op == Op::Where ? 1 : 0);
  const Value* typed = std::find_if_not(first, operands.end(), [](const Value& x) { return x.is_literal(); });
  FLYBACK_ASSERT(typed != operands.end(), op, " has only literals for operands");
  const DType dtype = typed->dtype();
  if (dtype == DType::Bool && operands.size() == 2) {
    const auto as_node = [&](const Value& x) { return x.is_literal() ? full(*typed, x.literal(), {}) : x; };
    if (std::optional<Value> bits = as_bit_op(op, as_node(first[0]), as_node(first[1]))) return *bits;
  }
  if (!accepts(info(op).domain, dtype)) decline("there is no ", op, " for ", dtype);

  Shape sizes = typed->sizes();
  for (const Value& x : operands) {
    if (x.is_literal()) continue;
    if (x.dtype() != (&x < first ? DType::Bool : dtype)) decline("it mixes ", x.dtype(), " with ", dtype);
    if (x.sizes() != sizes) sizes = common_shape(sizes, x.sizes());
  }
  std::vector<NodeId> ids;
  for (const Value& x : operands) {
    ids.push_back((x.is_literal() ? full(*typed, x.literal(), sizes) : broadcast(x, sizes)).id());
  }
  return typed->with(typed->builder().map(op, std::move(ids)));
}

Value sign(Value x) { return cast(x > 0, x.dtype()) - cast(x < 0, x.dtype()); }

Value cast(Value x, DType dtype) { return x.with(x.builder().cast(x.id(), dtype)); }

Value promote(Value x, DType dtype) { return cast(is_float(dtype) && !is_half(dtype) ? widen(x) : x, dtype); }

Value widen(Value x) { return x.with(x.builder().relax(x.id(), math_type(x.dtype()))); }

Value narrow(Value x, DType dtype) {
  if (x.dtype() != dtype && x.dtype() != math_type(dtype)) decline("it gives ", x.dtype(), " and PyTorch ", dtype);
  return x.with(x.builder().relax(x.id(), dtype));
}

Value full(Value like, double value, const Shape& sizes) {
  return like.with(like.builder().constant(value, like.dtype(), like.node().device, sizes));
}

Value number(Value like, const Expr& value) {
  return cast(like.with(like.builder().index(value, like.node().device, {})), like.dtype());
}

Shape common_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return common_shape(b, a);
  Shape sizes = a;
  const std::size_t lead = a.size() - b.size();
  for (std::size_t d = 0; d < b.size(); ++d) sizes[lead + d] = common_size(a[lead + d], b[d]);
  return sizes;
}

Value broadcast(Value x, const Shape& sizes) {
  require(x.sizes().size() <= sizes.size(), "an operand has too many dims to broadcast");
  for (auto from = x.sizes().rbegin(), to = sizes.rbegin(); from != x.sizes().rend(); ++from, ++to) {
    require(*from == 1 || *from == *to || !from->is_constant() || !to->is_constant(), "an operand does not broadcast");
  }
  return x.with(x.builder().broadcast(x.id(), sizes));
}

Value reshape(Value x, const Shape& sizes) {
  const Expr difference = product(x.sizes()) - product(sizes);
  require(!difference.is_constant() || difference == 0, "an operand has the wrong number of elements");
  return x.with(x.builder().reshape(x.id(), sizes));
}

Value permute(Value x, const Dims& order) { return x.with(x.builder().permute(x.id(), order)); }

Value view(Value x, Shape sizes, std::vector<Expr> at) {
  return x.with(x.builder().view(x.id(), std::move(sizes), std::move(at)));
}

Value select(const Expr& condition, Value if_not_negative, Value otherwise) {
  return otherwise.with(otherwise.builder().select(condition, if_not_negative.id(), otherwise.id()));
}

Value along(Value vector, int dim, int rank) {
  Shape sizes(static_cast<std::size_t>(rank - dim), 1);
  sizes.at(0) = product(vector.sizes());
  return reshape(vector, sizes);
}

Value view_or(Value x, std::vector<Expr> at, const Expr& condition, Value otherwise) {
  if (is_empty(x.sizes()) || condition.range().high < 0) return otherwise;
  return select(condition, view(x, otherwise.sizes(), std::move(at)), otherwise);
}

Expr least_margin(const std::vector<Expr>& margins) {
  std::optional<Expr> least;
  for (const Expr& margin : margins) {
    if (!proves_le(0, margin)) least = least ? min(*least, margin) : margin;
  }
  return least.value_or(0);
}

Dims dim_range(int begin, int end) {
  Dims dims(static_cast<std::size_t>(std::max(end - begin, 0)));
  std::iota(dims.begin(), dims.end(), begin);
  return dims;
}

Expr count_over(Value x, const Dims& dims) {
  Expr count = 1;
  for (int dim : dims) count *= x.size(dim);
  return count;
}

Value reduce(Reduction reduction, Value x, const Dims& dims) {
  // Bool and the short integers are reduced as i32.
  const DType dtype = x.dtype();
  const bool is_short = !is_float(dtype) && bytes_of(dtype) < 4;
  const Value result = x.with(x.builder().reduce(reduction, (is_short ? cast(x, DType::Int32) : x).id(), dims));
  return gives_position(reduction) ? result : cast(result, dtype);
}

Spread spread_of(Value x, const Dims& dims) {
  const Value centre = mean(widen(x), dims);
  const Value distance = widen(x) - centre;
  const Value squares = sum(square(distance), dims);
  // Half-precision values leave float32 enough spare bits for their sum.
  if (is_half(x.dtype())) return {centre, squares};
  // The distances add up to the first mean's rounding error, which a norm would magnify. Where the mean is smaller
  // than the spread, their own rounding is the larger error.
  const Value count = number(x, count_over(x, dims));
  const Value drift = where(squares < count * square(centre), sum(distance, dims), 0);
  const Value shift = drift / count;
  return {centre + shift, maximum(squares - drift * shift, 0)};
}

}  // namespace flyback
