// Bessel functions and Airy's. Most are a power series near 0, and an asymptotic or fitted one beyond.
#include <cmath>
#include <numbers>
#include <vector>

#include "ops/special.h"
#include "ops/table.h"

namespace flyback {
namespace {

using namespace special;
using std::numbers::pi;

// Starts at 1, and goes from term k - 1 to term k by `ratio(k)`.
template <class Ratio>
std::vector<double> series(int terms, Ratio ratio) {
  std::vector<double> coefficients;
  long double term = 1;
  for (int k = 1; k <= terms; term *= ratio(static_cast<long double>(k++))) {
    coefficients.push_back(static_cast<double>(term));
  }
  return coefficients;
}

// Of I(x) / (x/2)^order, in powers of (x/2)^2.
std::vector<double> series_of_i(int order, int terms) {
  return series(terms, [&](long double k) { return 1 / (k * (k + order)); });
}

template <int kOrder, bool kScaled>
Value bessel_i(Value x) {
  const Value size = abs(x);
  Value near = polynomial(square(size * 0.5), series_of_i(kOrder, x.dtype() == DType::Float64 ? 22 : 15));
  if (kOrder == 1) near = near * size * 0.5;
  const Value t = 16 / size - 1;
  const Value far = (kOrder == 0 ? polynomial(t, kBesselI0Tail) : polynomial(t, kBesselI1Tail)) / sqrt(size);
  const Value growth = exp(kScaled ? -size : size);
  const Value result = kScaled ? where(size <= 8, near * growth, far) : where(size <= 8, near, far * growth);
  return kOrder == 0 ? result : where(x < 0, -result, result);
}

template <int kOrder, bool kScaled>
Value bessel_k(const Site& s) {
  constexpr double kReach = 8.5;  // where the series loses as much to cancellation as the asymptotic one lacks
  const Value x = with_spare_digits(full_precision(s));
  const std::vector<double> plain = series_of_i(kOrder, 25);
  std::vector<double> weighted;
  for (double digamma = -std::numbers::egamma, k = 1; const double term : plain) {
    weighted.push_back(term * (digamma + kOrder * 0.5 / k));
    digamma += 1 / k++;
  }
  const Value half = x * 0.5;
  Value near = polynomial(square(half), weighted) - log(half) * polynomial(square(half), plain);
  if (kOrder == 1) near = 1 / x - half * near;

  const auto ratio = [](long double k) { return (4 * kOrder - (2 * k - 1) * (2 * k - 1)) / (8 * k); };
  const Value far = sqrt(pi / 2 / x) * polynomial(1 / x, series(17, ratio));
  const Value result = kScaled ? where(x <= kReach, near * exp(x), far) : where(x <= kReach, near, far * exp(-x));
  return without_spare_digits(where(eq(x, 0), kInfinity, result));
}

// Near a zero, the platforms' float32 forms keep few digits.
template <Op op>
Value oscillating(const Site& s) {
  const Value x = full_precision(s);
  return where(eq(abs(x), kInfinity), kNan, without_spare_digits(apply(op, {with_spare_digits(x)})));
}

Value spherical_j0(const Site& s) {
  const Value x = full_precision(s);
  return where(eq(x, 0), 1, where(eq(abs(x), kInfinity), 0, apply(Op::Sin, {x}) / x));
}

Value airy(const Site& s) {
  constexpr double kReach = 5.5;
  const Value x = with_spare_digits(full_precision(s));
  const Value cube = square(x) * x;
  const Value even = polynomial(cube, series(21, [](long double k) { return 1 / (3 * k * (3 * k - 1)); }));
  const Value odd = polynomial(cube, series(21, [](long double k) { return 1 / (3 * k * (3 * k + 1)); })) * x;
  const double at_zero = 1 / (std::cbrt(9.0) * std::tgamma(2.0 / 3));
  const double slope = -1 / (std::cbrt(3.0) * std::tgamma(1.0 / 3));
  const Value near = at_zero * even + slope * odd;

  // The asymptotic series' even and odd terms serve both sides.
  const auto ratio = [](long double k) { return (6 * k - 5) * (6 * k - 1) / (72 * k); };
  const auto even_terms = series(9, [&](long double k) { return ratio(2 * k - 1) * ratio(2 * k); });
  const auto odd_terms = series(8, [&](long double k) { return ratio(2 * k) * ratio(2 * k + 1); });
  const Value root = sqrt(abs(x));
  const Value phase = 2 * abs(x) * root / 3;
  const Value step = apply(Op::CopySign, {1 / square(phase), x});
  const Value p = polynomial(step, even_terms);
  const Value q = polynomial(step, odd_terms) * static_cast<double>(ratio(1)) / phase;
  const Value wave = apply(Op::Sin, {phase + pi / 4}) * p - apply(Op::Cos, {phase + pi / 4}) * q;
  const Value far = where(x < 0, wave, 0.5 * exp(-phase) * (p - q)) / sqrt(pi * root);
  return without_spare_digits(where(abs(x) <= kReach, near, where(eq(x, kInfinity), kNan, far)));
}

}  // namespace

void add_bessel(Table& table) {
  table.add("i0", [](const Site& s) { return bessel_i<0, false>(s.math(0)); });
  table.add("special_i0e", [](const Site& s) { return bessel_i<0, true>(s.math(0)); });
  table.add("special_i1", [](const Site& s) { return bessel_i<1, false>(s.math(0)); });
  table.add("special_i1e", [](const Site& s) { return bessel_i<1, true>(s.math(0)); });
  table.add("special_modified_bessel_i0", [](const Site& s) { return bessel_i<0, false>(full_precision(s)); });
  table.add("special_modified_bessel_i1", [](const Site& s) { return bessel_i<1, false>(full_precision(s)); });
  table.add("special_modified_bessel_k0", bessel_k<0, false>);
  table.add("special_modified_bessel_k1", bessel_k<1, false>);
  table.add("special_scaled_modified_bessel_k0", bessel_k<0, true>);
  table.add("special_scaled_modified_bessel_k1", bessel_k<1, true>);
  table.add("special_bessel_j0", oscillating<Op::J0>);
  table.add("special_bessel_j1", oscillating<Op::J1>);
  table.add("special_bessel_y0", oscillating<Op::Y0>);
  table.add("special_bessel_y1", oscillating<Op::Y1>);
  table.add("special_spherical_bessel_j0", spherical_j0);
  table.add("special_airy_ai", airy);
}

}  // namespace flyback
