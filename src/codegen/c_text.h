// The pieces of C++ text that both back ends write alike.
#pragma once

#include <functional>
#include <string>

#include "ir/op.h"
#include "plan/expr.h"
#include "support/text.h"

namespace flyback {

// Lines of code, indented by their braces.
class CodeWriter {
 public:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_.append(2 * depth_, ' ');
    (append(text_, parts), ...);
    text_ += '\n';
  }
  template <class... Parts>
  void open(const Parts&... parts) {
    if constexpr (sizeof...(parts) == 0) {
      line("{");
    } else {
      line(parts..., " {");
    }
    ++depth_;
  }
  void close(std::string_view after = "") {
    --depth_;
    line("}", after);
  }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::size_t depth_ = 0;
};

// An index as a C++ expression; `leaf` spells each Symbol, Axis and Loaded atom, all in one signed integer type. It
// uses / and % where nothing can be negative, and otherwise calls fb::floor_div, fb::floor_mod, fb::index_min and
// fb::index_max, whose two arguments may differ in width.
using LeafText = std::function<std::string(const Atom&)>;
// Replaces / and %, given the atom and the text of its two operands.
using DivisionText = std::function<std::string(const Atom&, const std::string&, const std::string&)>;
std::string c_index(const Expr& index, const LeafText& leaf, const DivisionText& divide = {});

// The conjunction of `guard`, which is not empty.
std::string c_guard(const std::vector<Expr>& guard, const LeafText& leaf, const DivisionText& divide = {});

// An exact literal of a compute type. Infinities and NaN are spelled fb::infinity<T>() and fb::nan<T>().
std::string c_literal(const Scalar& value, DType type);

}  // namespace flyback
