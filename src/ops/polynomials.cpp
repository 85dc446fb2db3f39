// Orthogonal polynomials. A kernel has no loop of its own for each element, so recurrences are written out.
#include <cmath>
#include <limits>
#include <string>

#include "ops/special.h"
#include "ops/table.h"

namespace flyback {
namespace {

using namespace special;

constexpr int kHighestDegree = 32;

// The polynomials of degree 0 to at least `degree`. `next(k, this, before)` gives that of degree k + 1.
template <class Next>
Values recurrence(int degree, Value first, Next next) {
  Values all{full(first, 1, first.sizes()), first};
  for (int k = 1; k < degree; ++k) all.push_back(next(k, all[k], all[k - 1]));
  return all;
}

template <class Next>
Value of_constant_degree(const Site& s, Value first, Next next) {
  require(s.is_number("n"), "its degree is not a constant");
  const double degree = std::trunc(s.number("n"));
  require(degree <= kHighestDegree, "its degree is too high to write out");
  if (degree < 0) return s.zeros();
  return recurrence(static_cast<int>(degree), first, next)[static_cast<int>(degree)];
}

template <int kScale>
Value hermite(const Site& s) {
  const Value x = kScale * full_precision(s);
  return of_constant_degree(s, x, [&](int k, Value p, Value before) { return x * p - kScale * k * before; });
}

Value laguerre(const Site& s) {
  const Value first = 1 - full_precision(s);
  return of_constant_degree(s, first,
                            [&](int k, Value p, Value before) { return ((2 * k + first) * p - k * before) / (k + 1); });
}

Value legendre(const Site& s) {
  const Value x = full_precision(s);
  return of_constant_degree(s, x,
                            [&](int k, Value p, Value before) { return ((2 * k + 1) * x * p - k * before) / (k + 1); });
}

enum class Kind : std::uint8_t { T, U, V, W };

// Each is f((n + shift) angle) / f(shift angle), where f is a sine or a cosine, or beyond 1 their hyperbolic form.
// A negative x is mirrored, which swaps V with W.
Value chebyshev_by_angle(Kind kind, Value x, Value n) {
  const double shift = kind == Kind::T ? 0 : kind == Kind::U ? 1 : 0.5;
  const Value size = abs(x);
  const Value inner = apply(Op::Acos, {minimum(size, 1)});
  const Value outer = apply(Op::Acosh, {maximum(size, 1)});
  const auto ratio = [&](Op circular, Op hyperbolic) {
    const auto f = [&](Value times) {
      return where(size < 1, apply(circular, {times * inner}), apply(hyperbolic, {times * outer}));
    };
    return shift == 0 ? f(n) : f(n + shift) / f(shift);
  };
  const auto cosines = [&] { return ratio(Op::Cos, Op::Cosh); };
  const auto sines = [&] { return where(eq(size, 1), (n + shift) / shift, ratio(Op::Sin, Op::Sinh)); };
  const Value mirrored = kind == Kind::T   ? cosines()
                         : kind == Kind::U ? sines()
                                           : where(kind == Kind::V ? x < 0 : x >= 0, sines(), cosines());
  // Two steps after eager's recurrence overflows, it takes one infinity from another.
  const Value is_number = abs(mirrored) * exp(-2 * outer) <= std::numeric_limits<float>::max();
  const Value is_odd = ne(n, 2 * apply(Op::Floor, {n * 0.5}));
  return where(is_number, where((x < 0) & is_odd, -mirrored, mirrored), kNan);
}

// Up to kLastRecurred eager too uses the recurrence, whose zeros are exact.
template <Kind kind, bool kShifted, int kLastRecurred>
Value chebyshev(const Site& s) {
  const auto placed = [](Value given) { return kShifted ? given + given - 1 : given; };
  const Value x = placed(full_precision(s));
  const Value first = kind == Kind::T ? x : kind == Kind::U ? x + x : x + x + (kind == Kind::V ? -1 : 1);
  const auto next = [&](int, Value p, Value before) { return (x + x) * p - before; };
  if (s.is_number("n") && s.number("n") <= kLastRecurred) return of_constant_degree(s, first, next);

  const Value n = apply(Op::Trunc, {s.math("n")});
  Value result =
      without_spare_digits(chebyshev_by_angle(kind, placed(with_spare_digits(s.math(0))), with_spare_digits(n)));
  const Values recurred = recurrence(kLastRecurred, first, next);
  for (int k = 0; k <= kLastRecurred; ++k) result = where(eq(n, k), recurred[k], result);
  return where((n >= 0) & (n < 0x1p63), result, 0);
}

}  // namespace

void add_polynomials(Table& table) {
  const auto add = [&](const char* name, Value (*lowering)(const Site&)) {
    const std::string op = concat("special_", name);
    table.add(concat(op, ' ', op, ".x_scalar ", op, ".n_scalar"), lowering);
  };
  add("hermite_polynomial_h", hermite<2>);
  add("hermite_polynomial_he", hermite<1>);
  add("laguerre_polynomial_l", laguerre);
  add("legendre_polynomial_p", legendre);
  add("chebyshev_polynomial_t", chebyshev<Kind::T, false, 6>);
  add("chebyshev_polynomial_u", chebyshev<Kind::U, false, 8>);
  add("chebyshev_polynomial_v", chebyshev<Kind::V, false, 8>);
  add("chebyshev_polynomial_w", chebyshev<Kind::W, false, 8>);
  add("shifted_chebyshev_polynomial_t", chebyshev<Kind::T, true, 6>);
  add("shifted_chebyshev_polynomial_u", chebyshev<Kind::U, true, 6>);
  add("shifted_chebyshev_polynomial_v", chebyshev<Kind::V, true, 6>);
  add("shifted_chebyshev_polynomial_w", chebyshev<Kind::W, true, 4>);
}

}  // namespace flyback
