// Reductions and softmax.
#include <cmath>
#include <limits>
#include <optional>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Dims reduced_dims(const Site& s) { return s.dims("dim", static_cast<int>(s.meta(0).layout.sizes.size())); }

// Drops the reduced dims unless PyTorch keeps them.
Value shaped(const Site& s, Value x) { return reshape(x, s.shape()); }

// The operand as the result's dtype, which a dtype= argument may have chosen, and then in its math type.
Value accumulated(const Site& s) { return widen(cast(s.tensor(0), s.dtype())); }

// Eager adds so few terms one after another, which decides the result where they cancel. It is pointwise work, too.
std::optional<Value> short_sum(Value x, const Dims& dims) {
  constexpr std::int64_t kMostTerms = 4;
  if (dims.size() != 1 || !is_float(x.dtype())) return std::nullopt;
  const Expr& terms = x.size(dims[0]);
  if (!terms.is_constant() || terms.constant() < 2 || terms.constant() > kMostTerms) return std::nullopt;
  Value result = 0;
  for (std::int64_t k = 0; k < terms.constant(); ++k)
    result = result + x.with(x.builder().slice(x.id(), dims[0], k, 1));
  return result;
}

template <Reduction reduction>
Value total(const Site& s) {
  // On bool, these are "any" and "all", which cannot overflow.
  constexpr Reduction kOnBool = reduction == Reduction::Sum ? Reduction::Max : Reduction::Min;
  const Value x = accumulated(s);
  if (x.dtype() == DType::Bool) return shaped(s, reduce(kOnBool, cast(x, DType::Int32), reduced_dims(s)) > 0);
  const std::optional<Value> added = reduction == Reduction::Sum ? short_sum(x, reduced_dims(s)) : std::nullopt;
  return shaped(s, added ? *added : reduce(reduction, x, reduced_dims(s)));
}

Value sum_of_numbers(const Site& s) {
  const Value x = s.tensor(0);
  require(is_float(s.dtype()) || !is_float(x.dtype()), "it sums floats as integers");
  if (!is_float(x.dtype())) return total<Reduction::Sum>(s);
  return shaped(s, sum(where(ne(x, x), 0, accumulated(s)), reduced_dims(s)));
}

Value trace(const Site& s) {
  const Value x = accumulated(s);
  require(x.rank() == 2, "its operand is not a matrix");
  const Shape length{min(x.size(0), x.size(1))};
  const Expr position = coordinates(length)[0];
  return shaped(s, sum(view(x, length, {position, position}), {0}));
}

template <Reduction reduction>
Value extreme(const Site& s) {
  const Value x = s.tensor(0);
  const Dims dims = reduced_dims(s);
  require(count_over(x, dims) != 0, "it reduces an empty dim");
  return shaped(s, reduce(reduction, gives_position(reduction) ? x : widen(x), dims));
}

template <Reduction of_values, Reduction of_positions>
Values extreme_pair(const Site& s) {
  return {extreme<of_values>(s), extreme<of_positions>(s)};
}

template <Reduction reduction>
Value any_or_all(const Site& s) {
  const Value x = cast(cast(s.tensor(0), DType::Bool), DType::Int32);
  // Here alone, an empty list of dims reduces nothing.
  const Dims dims = s.has("dim") && s.sizes("dim").empty() ? Dims{} : reduced_dims(s);
  return shaped(s, cast(reduce(reduction, x, dims) > 0, s.dtype()));
}

template <bool takes_root>
Values spread_and_mean(const Site& s) {
  const Value x = s.operand(0, s.dtype());
  const Dims dims = reduced_dims(s);
  const double correction = s.has("unbiased") ? s.number("unbiased") : s.number_or("correction", 1);
  auto [centre, squares] = spread_of(x, dims);
  const Value variance = squares / maximum(number(squares, count_over(x, dims)) - correction, 0);
  // Eager's CPU kernel works in float64, so its mean survives cancellation.
  if (s.dtype() == DType::Float32 && !s.on_gpu()) centre = cast(mean(cast(x, DType::Float64), dims), s.dtype());
  return {shaped(s, takes_root ? sqrt(variance) : variance), shaped(s, centre)};
}

Value log_sum_exp(const Site& s) {
  const Value x = s.math(0);
  const Dims dims = reduced_dims(s);
  const Value top = reduce(Reduction::Max, x, dims);
  const Value shift = where(eq(abs(top), kInfinity), 0, top);
  return shaped(s, log(sum(exp(x - shift), dims)) + shift);
}

Value norm_of(const Site& s, Value operand) {
  const Value x = widen(operand);
  const Dims dims = s.dims("dim", x.rank());
  const double order = s.number_or("ord", s.number_or("p", 2));
  if (order == 0) return shaped(s, sum(cast(ne(operand, 0), x.dtype()), dims));
  if (order == 1 || count_over(x, dims) == 1) return shaped(s, sum(abs(x), dims));
  if (order == 2) return shaped(s, sqrt(sum(square(x), dims)));
  if (std::isinf(order)) {
    require(proves_le(1, count_over(x, dims)), "it may reduce an empty dim");
    return shaped(s, reduce(order > 0 ? Reduction::Max : Reduction::Min, abs(x), dims));
  }
  return shaped(s, apply(Op::Pow, {sum(apply(Op::Pow, {abs(x), order}), dims), 1 / order}));
}

struct Softmax {
  Value top;
  Value shifted;
  Value total;
};

Softmax softmax_parts(const Site& s) {
  const Value x = s.math(0);
  const Dims dims = reduced_dims(s);
  const Value top = reduce(Reduction::Max, x, dims);
  return {top, x - top, sum(exp(x - top), dims)};
}

Value probabilities(const Softmax& parts) { return exp(parts.shifted) * (1 / parts.total); }

Value safe_softmax(const Site& s) {
  const Softmax parts = softmax_parts(s);
  return where(eq(parts.top, -kInfinity), 0, probabilities(parts));
}

Value log_softmax(const Site& s) {
  const Softmax parts = softmax_parts(s);
  return parts.shifted - log(parts.total);
}

Value softmax_backward(const Site& s) {
  const Value gradient = widen(s.tensor(0));
  const Value y = widen(s.tensor(1));
  if (s.dtype() != DType::Float32) return y * (gradient - sum(gradient * y, reduced_dims(s)));
  // Under a sharp softmax the total all but cancels the largest term's gradient, so it is kept in two parts.
  const Value total = sum(cast(gradient, DType::Float64) * cast(y, DType::Float64), reduced_dims(s));
  const Value high = cast(total, DType::Float32);
  return y * ((gradient - high) - cast(total - cast(high, DType::Float64), DType::Float32));
}

Value log_softmax_backward(const Site& s) {
  const Value gradient = widen(s.tensor(0));
  return gradient - exp(widen(s.tensor(1))) * sum(gradient, reduced_dims(s));
}

}  // namespace

void add_reductions(Table& table) {
  table.add("sum sum.dim_IntList", total<Reduction::Sum>);
  table.add("prod prod.dim_int", total<Reduction::Prod>);
  table.add("mean mean.dim", [](const Site& s) {
    require(is_float(s.dtype()), "it averages integers");
    return shaped(s, mean(accumulated(s), reduced_dims(s)));
  });
  table.add("amax max", extreme<Reduction::Max>);
  table.add("amin min", extreme<Reduction::Min>);
  table.add("argmax", extreme<Reduction::ArgMax>);
  table.add("argmin", extreme<Reduction::ArgMin>);
  table.add("max.dim", extreme_pair<Reduction::Max, Reduction::ArgMax>);
  table.add("min.dim", extreme_pair<Reduction::Min, Reduction::ArgMin>);
  table.add("aminmax", extreme_pair<Reduction::Min, Reduction::Max>);
  table.add("any any.dim any.dims", any_or_all<Reduction::Max>);
  table.add("all all.dim all.dims", any_or_all<Reduction::Min>);
  table.add("var var.dim var.correction", [](const Site& s) { return spread_and_mean<false>(s)[0]; });
  table.add("std std.dim std.correction", [](const Site& s) { return spread_and_mean<true>(s)[0]; });
  table.add("var_mean var_mean.dim var_mean.correction", spread_and_mean<false>);
  table.add("std_mean std_mean.dim std_mean.correction", spread_and_mean<true>);
  table.add("logsumexp", log_sum_exp);
  table.add("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype",
            [](const Site& s) { return norm_of(s, s.operand(0, s.dtype())); });
  table.add("dist", [](const Site& s) { return norm_of(s, narrow(s.math(0) - s.math(1), s.dtype())); });
  table.add("nansum", sum_of_numbers);
  table.add("trace", trace);
  table.add("count_nonzero count_nonzero.dim_IntList", [](const Site& s) {
    return shaped(s, sum(cast(cast(s.tensor(0), DType::Bool), DType::Int64), reduced_dims(s)));
  });
  table.add("_softmax softmax.int", [](const Site& s) { return probabilities(softmax_parts(s)); });
  table.add("_safe_softmax", safe_softmax);
  table.add("_log_softmax log_softmax.int", log_softmax);
  table.add("_softmax_backward_data", softmax_backward);
  table.add("_log_softmax_backward_data", log_softmax_backward);
}

}  // namespace flyback
