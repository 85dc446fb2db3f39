#include "codegen/cuda/divisors.h"

#include <algorithm>

#include "support/text.h"

namespace flyback::cuda {

std::string Divisors::inverse_of(const Expr& divisor) {
  if (!uses_inverses_ || divisor.is_constant() || !divisor.is_size()) return {};
  const auto position = std::ranges::find(divisors_, divisor) - divisors_.begin();
  if (position == std::ssize(divisors_)) divisors_.push_back(divisor);
  return concat("inverse", position);
}

std::string Divisors::quotient(const std::string& dividend, const Expr& divisor, const std::string& divisor_text) {
  const std::string inverse = inverse_of(divisor);
  return inverse.empty() ? concat(dividend, " / ", divisor_text) : concat("fb::divide(", dividend, ", ", inverse, ")");
}

std::string Divisors::remainder(const std::string& dividend, const Expr& divisor, const std::string& divisor_text) {
  const std::string inverse = inverse_of(divisor);
  if (inverse.empty()) return concat(dividend, " % ", divisor_text);
  return concat("fb::remainder(", dividend, ", ", divisor_text, ", ", inverse, ")");
}

std::string Divisors::operator()(const Atom& atom, const std::string& left, const std::string& right) {
  // A size alone may be too large for an inverse, and costs a warp next to nothing.
  if (atom.is_size) return concat("(", left, atom.kind == AtomKind::FloorDiv ? " / " : " % ", right, ")");
  const std::string dividend = concat("count(", left, ")");
  const std::string divisor = atom.right.is_constant() ? right : concat("count(", right, ")");
  return concat("index(",
                atom.kind == AtomKind::FloorDiv ? quotient(dividend, atom.right, divisor)
                                                : remainder(dividend, atom.right, divisor),
                ")");
}

std::vector<Expr> Divisors::inverses() const {
  std::vector<Expr> values;
  for (const Expr& divisor : divisors_) values.push_back(floor_div(std::int64_t{1} << 62, divisor) + 1);
  return values;
}

}  // namespace flyback::cuda
