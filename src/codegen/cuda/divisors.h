// Spells a kernel's divisions. One by a size becomes a product with an inverse that the host works out.
#pragma once

#include <string>
#include <vector>

#include "plan/expr.h"

namespace flyback::cuda {

class Divisors {
 public:
  // Inverses serve only 32-bit indices, in a kernel that can take more arguments.
  explicit Divisors(bool uses_inverses) : uses_inverses_(uses_inverses) {}

  // The texts are of the type `count`, as the results are.
  std::string quotient(const std::string& dividend, const Expr& divisor, const std::string& divisor_text);
  std::string remainder(const std::string& dividend, const Expr& divisor, const std::string& divisor_text);

  // A DivisionText, whose result is an `index`.
  std::string operator()(const Atom& atom, const std::string& left, const std::string& right);

  // The value of each parameter inverseK.
  [[nodiscard]] std::vector<Expr> inverses() const;

 private:
  // Empty if it has none.
  std::string inverse_of(const Expr& divisor);

  bool uses_inverses_;
  std::vector<Expr> divisors_;
};

}  // namespace flyback::cuda
