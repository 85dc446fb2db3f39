// Special functions: the relatives of log, of the error function and of the gamma function.
#include "ops/special.h"

#include <array>
#include <cmath>
#include <numbers>

#include "ops/table.h"

namespace flyback {
namespace special {

Value polynomial(Value x, std::span<const double> coefficients) {
  Value total = coefficients.back();
  for (std::size_t k = coefficients.size() - 1; k-- > 0;) total = total * x + coefficients[k];
  return total;
}

Value full_precision(const Site& s, Key key) {
  require(!is_half(s.dtype()), "PyTorch does not have it in half precision");
  return s.math(key);
}

void require_narrow(Value x) { require(x.dtype() != DType::Float64, "in float64 it would not round as PyTorch does"); }

Value with_spare_digits(Value x) {
  require_narrow(x);
  return cast(x, DType::Float64);
}

}  // namespace special

namespace {

using namespace special;
using std::numbers::pi;

Value sinc(const Site& s) {
  const Value x = s.math(0);
  return where(eq(x, 0), 1, apply(Op::Sin, {pi * x}) / (pi * x));
}

Value entropy(const Site& s) {
  const Value x = s.math(0);
  return where(x < 0, -kInfinity, where(eq(x, 0), 0, -x * log(x)));
}

Value log_add_exp2(const Site& s) {
  require(is_float(s.common_type(0, 1)), "its operands are not floats");
  const Value a = s.math(0);
  const Value b = s.math(1);
  const Value rest = log1p(apply(Op::Exp2, {-abs(a - b)})) * std::numbers::log2e;
  return where(eq(abs(a), kInfinity) & eq(a, b), a, maximum(a, b) + rest);
}

struct Bounds {
  Value low;
  Value high;
};

// Eager's CPU kernels hold them in the tensor's own type.
Bounds logit_bounds(const Site& s) {
  const DType dtype = s.on_gpu() ? math_type(s.dtype()) : s.dtype();
  const Scalar low = convert(s.number("eps"), dtype);
  return {widen(s.constant(low, dtype)), widen(s.constant(1 - std::get<double>(low), dtype))};
}

Value logit(const Site& s) {
  Value x = s.math(0);
  if (s.number_or("eps", -1) >= 0) {
    const auto [low, high] = logit_bounds(s);
    x = where(x < low, low, minimum(x, high));  // the bounds may cross
  }
  return log(x / (1 - x));
}

Value logit_backward(const Site& s) {
  const Value x = cast(s.rounded(1, s.dtype()), math_type(s.dtype()));
  const Value gradient = s.math(0) / (x * (1 - x));
  if (s.number_or("eps", -1) < 0) return where((x < 0) | (x > 1), kNan, gradient);
  const auto [low, high] = logit_bounds(s);
  return where((x < low) | (x > high), 0, gradient);
}

Value erfcx_of_positive(Value x) { return polynomial(1 - 8 / (x + 4), kScaledErfc) / (x + 0.5); }

Value erfcx(const Site& s) {
  const Value x = full_precision(s);
  require_narrow(x);  // eager is 5 units in the last place off near 0
  const Value mirrored = erfcx_of_positive(abs(x));
  return where(x < 0, 2 * exp(square(x)) - mirrored, mirrored);
}

Value log_normal_cdf(const Site& s) {
  const Value x = full_precision(s);
  const Value t = x * (std::numbers::sqrt2 / 2);
  return where(x < -1, log(erfcx_of_positive(abs(t)) * 0.5) - square(t), log1p(apply(Op::Erfc, {t}) * -0.5));
}

// `rest` is 1 - y^2, which keeps the digits of a tail that y has lost.
Value inverse_erf(Value y, Value rest) {
  const Value w = -log(rest);
  const Value centre = polynomial(w / 3 - 1, kErfinvCentre);
  const Value u = log(w);
  const Value tail =
      sqrt(w) * where(u < 3.75, polynomial(u - 2.75, kErfinvTail), polynomial((u - 5.25) / 1.5, kErfinvFarTail));
  return y * where(w < 6, centre, where(eq(rest, 0), kInfinity, tail));
}

Value erfinv(const Site& s) {
  const Value y = s.math(0);
  require_narrow(y);  // eager's Newton steps lose digits in the tails
  return inverse_erf(y, (1 - y) * (1 + y));
}

Value normal_quantile(const Site& s) {
  const Value p = full_precision(s);
  return std::numbers::sqrt2 * inverse_erf(2 * p - 1, 4 * p * (1 - p));
}

// The Bernoulli numbers B2, B4, B6 and B8. With kShifts terms summed first, they give nine digits of an infinite sum.
constexpr std::array kBernoulli{1.0 / 6, -1.0 / 30, 1.0 / 42, -1.0 / 30};
constexpr int kShifts = 6;

Value digamma(Value x) {
  const Value z = where(x < 0, 1 - x, x);
  std::array<double, kBernoulli.size() + 1> series{};
  for (std::size_t k = 1; k < series.size(); ++k) series[k] = kBernoulli[k - 1] / (2.0 * static_cast<double>(k));
  const Value far = z + kShifts;
  const Value inverse = 1 / far;
  Value total = log(far) - 0.5 * inverse - polynomial(square(inverse), series);
  for (int k = kShifts - 1; k > 0; --k) total = total - 1 / (z + k);
  total = total - 1 / z;
  const Value fraction = x - apply(Op::Trunc, {x});
  return where(x < 0, where(eq(fraction, 0), kNan, total - pi / apply(Op::Tan, {pi * fraction})), total);
}

Value inverse_power(Value base, Value order) {
  if (!order.is_literal()) return apply(Op::Pow, {base, -order});
  Value factor = 1 / base;
  Value power;
  for (auto n = static_cast<unsigned>(order.literal()); n != 0; n /= 2, factor = square(factor)) {
    if (n % 2 == 1) power = power.is_literal() ? factor : power * factor;
  }
  return power;
}

// The sum of (q + k)^-order over all k from 0, for a positive q, by Euler and Maclaurin. A literal order is whole.
Value hurwitz_zeta(Value order, Value q) {
  const auto order_plus = [&](int k) { return order.is_literal() ? Value(order.literal() + k) : order + k; };
  const Value far = q + kShifts;
  const Value inverse = 1 / far;
  Value factor = order * inverse * 0.5;
  Value rest = far / order_plus(-1) + 0.5 + kBernoulli[0] * factor;
  for (int k = 1; k < std::ssize(kBernoulli); ++k) {
    factor =
        factor * (square(inverse) * order_plus(2 * k - 1) * order_plus(2 * k)) * (1.0 / ((2 * k + 1) * (2 * k + 2)));
    rest = rest + kBernoulli[k] * factor;
  }
  Value first = inverse_power(q, order);
  for (int k = 1; k < kShifts; ++k) first = first + inverse_power(q + k, order);
  const Value last = inverse_power(far, order);
  return where(eq(last, 0) & (first > 0), first, first + last * rest);
}

// For a whole order and any q. `parity` is -1 to that power: the terms below 0 are a difference of two sums above it.
Value zeta_of_any(Value order, Value parity, Value q) {
  const Value floor = apply(Op::Floor, {q});
  const Value above = hurwitz_zeta(order, where(q < 0, q - floor, q));
  const Value mirrored = parity * hurwitz_zeta(order, abs(floor + 1 - q));
  const Value total = where(q < 0, above + mirrored - parity * hurwitz_zeta(order, 1 + abs(q)), above);
  return where((q <= 0) & eq(q, floor), kInfinity, total);
}

Value zeta(const Site& s) {
  const Value order = with_spare_digits(full_precision(s, 0));
  const Value q = with_spare_digits(full_precision(s, 1));
  const Value remainder = order - 2 * apply(Op::Floor, {order * 0.5});
  const Value parity = where(eq(remainder, 1), -1, where(eq(remainder, 0), full(order, 1, {}), kNan));
  const Value diverges = eq(order, 1) | (eq(order, kInfinity) & (q < 0));
  return without_spare_digits(where(diverges, kInfinity, where(order < 1, kNan, zeta_of_any(order, parity, q))));
}

// As in eager, the poles below 0 are finite, since pi is rounded.
Value trigamma(Value x) {
  const Value total = hurwitz_zeta(2, where(x < 0, 1 - x, x));
  return where(x < 0, pi * pi / square(apply(Op::Sin, {pi * x})) - total, where(eq(x, kInfinity), 0, total));
}

Value polygamma(const Site& s) {
  constexpr std::int64_t kHighestOrder = 30;  // a little further, eager's factorial overflows
  const std::int64_t n = s.integer("n");
  require(n >= 0 && n <= kHighestOrder, "its order is out of range");
  const Value x = with_spare_digits(s.math("self"));
  if (n < 2) return without_spare_digits(n == 0 ? digamma(x) : trigamma(x));
  const auto order = static_cast<double>(n + 1);
  const double parity = n % 2 == 0 ? -1 : 1;
  return without_spare_digits(parity * std::tgamma(order) * zeta_of_any(order, parity, x));
}

Value multivariate_lgamma(const Site& s) {
  const std::int64_t p = s.integer("p");
  require(p >= 1 && s.meta(0).dtype != DType::Bool, "PyTorch rejects its arguments");
  const Value x = s.math(0);
  Shape sizes = x.sizes();
  sizes.emplace_back(1);
  const Value halves = 0.5 * cast(s.index(Expr::axis(0, p), {p}), x.dtype());
  // Rounded as in eager, since that may land on a pole.
  const Value shifted = widen(cast(reshape(x, sizes) - halves, s.dtype()));
  const Value total = sum(apply(Op::Lgamma, {shifted}), {x.rank()});
  return reshape(total + static_cast<double>(p) * static_cast<double>(p - 1) * std::log(pi) / 4, s.shape());
}

}  // namespace

void add_special(Table& table) {
  table.add("sinc", sinc);
  table.add("special_entr", entropy);
  table.add("logaddexp2", log_add_exp2);
  table.add("logit", logit);
  table.add("logit_backward", logit_backward);
  table.add("special_erfcx", erfcx);
  table.add("special_log_ndtr", log_normal_cdf);
  table.add("erfinv", erfinv);
  table.add("special_ndtri", normal_quantile);
  table.add("digamma", [](const Site& s) { return without_spare_digits(digamma(with_spare_digits(s.math(0)))); });
  table.add("polygamma", polygamma);
  table.add("mvlgamma", multivariate_lgamma);
  table.add("special_zeta special_zeta.self_scalar special_zeta.other_scalar", zeta);
}

}  // namespace flyback
