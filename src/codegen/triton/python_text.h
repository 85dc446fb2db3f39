// The pieces of a Triton kernel's text.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "ir/op.h"
#include "plan/expr.h"
#include "plan/specialisation.h"
#include "support/text.h"

namespace flyback::triton {

// Lines of Python. One that is too long breaks inside its brackets.
class PythonWriter {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    add(concat(parts...));
  }
  template <class... Parts>
  void open(const Parts&... parts) {
    line(parts..., ':');
    ++depth_;
  }
  void close() { --depth_; }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  void add(std::string_view line);

  std::string text_;
  std::size_t depth_ = 0;
};

// How tightly an expression binds. Python's bitwise operators bind tighter than its comparisons.
enum class Binds : std::uint8_t { Comparison, Bitwise, Sum, Product, Sign, Primary };

// The dims of a block that a value extends along. With neither it is a scalar.
using Dims = unsigned;
inline constexpr Dims kDown = 1;
inline constexpr Dims kAcross = 2;

struct Code {
  std::string text;
  Dims dims = 0;
  Binds binds = Binds::Primary;

  [[nodiscard]] bool empty() const { return text.empty(); }
};

inline const std::string& to_string(const Code& code) { return code.text; }

Code infix(const Code& left, std::string_view sign, const Code& right);
Code negated(const Code& x);
Code call(std::string_view function, const std::vector<Code>& arguments);
Code cast(const Code& x, DType type);
// An empty mask always holds.
Code both(const Code& a, const Code& b);

std::string type_name(DType dtype);

// A block of one number, which is not -0.
std::string filled(const std::string& shape, const Scalar& value, DType type);
// A constant of exactly this type.
Code typed_literal(const Scalar& value, DType type);
// The same as a bare number, if that is exact beside a value of the type under every Triton's rules of promotion.
Code bare_literal(const Scalar& value, DType type);

// Spells the indices of a kernel that has these parameters.
struct IndexSpeller {
  const Specialisation& parameters;
  std::function<Code(const Atom&)> name;  // of each leaf, and of any other atom that has one

  [[nodiscard]] Code operator()(const Expr& index) const;
  // An atom that is no leaf, from its operands.
  [[nodiscard]] Code compound(const Atom& atom) const;
  // `test >= 0`, in a form in which Triton sees that a vector's lanes agree.
  [[nodiscard]] Code holds(const Expr& test) const;

 private:
  [[nodiscard]] Code term(std::int64_t coefficient, const Term& term) const;
  [[nodiscard]] bool is_multiple_of_16(const Atom* symbol) const;
};

}  // namespace flyback::triton
