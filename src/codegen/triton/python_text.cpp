#include "codegen/triton/python_text.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>

namespace flyback::triton {
namespace {

constexpr std::size_t kColumns = 120;
constexpr std::size_t kIndent = 4;

std::string within(const Code& x, Binds least) { return x.binds < least ? concat('(', x.text, ')') : x.text; }

Binds binding_of(std::string_view sign) {
  if (sign == "+" || sign == "-") return Binds::Sum;
  if (sign == "*" || sign == "/" || sign == "//" || sign == "%") return Binds::Product;
  return sign == "&" || sign == "|" || sign == "^" ? Binds::Bitwise : Binds::Comparison;
}

Code number(std::string text) {
  const Binds binds = text.starts_with('-') ? Binds::Sign : Binds::Primary;
  return {std::move(text), 0, binds};
}

template <class Float>
std::string shortest_digits(Float value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string digits_of(const Scalar& value, DType type) {
  if (const auto* whole = std::get_if<std::int64_t>(&value)) return std::to_string(*whole);
  const double real = std::get<double>(value);
  if (std::isnan(real)) return R"(float("nan"))";
  if (std::isinf(real)) return real < 0 ? R"(float("-inf"))" : R"(float("inf"))";
  if (type == DType::Float32) {
    // Python reads them as a double, so they are rounded twice.
    const std::string few = shortest_digits(static_cast<float>(real));
    double read = 0;
    std::from_chars(few.data(), few.data() + few.size(), read);
    if (static_cast<float>(read) == real && std::abs(read) <= std::numeric_limits<float>::max() &&
        std::abs(read) >= std::numeric_limits<float>::min())
      return few;
  }
  return shortest_digits(real);
}

Code integer(std::int64_t value) { return bare_literal(value, DType::Int64); }

}  // namespace

void PythonWriter::add(std::string_view line) {
  std::size_t indent = line.empty() ? 0 : kIndent * depth_;
  int brackets = 0;
  while (indent + line.size() > kColumns && !line.starts_with('#')) {
    // The last space in reach that is inside the fewest brackets.
    std::size_t best = 0;
    int fewest = std::numeric_limits<int>::max();
    int open = brackets;
    for (std::size_t at = 0; at < line.size() && (indent + at < kColumns || best == 0); ++at) {
      open += line[at] == '(' || line[at] == '[' ? 1 : line[at] == ')' || line[at] == ']' ? -1 : 0;
      if (line[at] != ' ' || open == 0 || (open > fewest && best > kColumns / 2)) continue;
      best = at;
      fewest = open;
    }
    if (best == 0) break;
    text_.append(indent, ' ').append(line.substr(0, best)) += '\n';
    line.remove_prefix(best + 1);
    brackets = fewest;
    indent = kIndent * (depth_ + 2);
  }
  text_.append(indent, ' ').append(line) += '\n';
}

Code infix(const Code& left, std::string_view sign, const Code& right) {
  const Binds binds = binding_of(sign);
  // Comparisons would chain, and few readers know the order of the bitwise operators.
  const Binds tighter = binds <= Binds::Bitwise ? Binds::Sum : binds == Binds::Sum ? Binds::Product : Binds::Sign;
  const bool continues = binds > Binds::Bitwise || (sign == "&" && left.text.find_first_of("|^") == std::string::npos);
  return {concat(within(left, continues ? binds : tighter), ' ', sign, ' ', within(right, tighter)),
          left.dims | right.dims, binds};
}

Code negated(const Code& x) { return {"-" + within(x, Binds::Primary), x.dims, Binds::Sign}; }

Code call(std::string_view function, const std::vector<Code>& arguments) {
  Code result{concat(function, '(', join(arguments), ')')};
  for (const Code& argument : arguments) result.dims |= argument.dims;
  return result;
}

Code cast(const Code& x, DType type) {
  // Triton's JIT makes a constant of an argument that equals 1, and a constant has no `to`.
  if (x.dims == 0) return call("tl.cast", {x, {type_name(type)}});
  return {concat(within(x, Binds::Primary), ".to(", type_name(type), ')'), x.dims};
}

Code both(const Code& a, const Code& b) { return a.empty() ? b : b.empty() ? a : infix(a, "&", b); }

std::string type_name(DType dtype) {
  static constexpr std::array kNames{"int1",  "uint8",   "int8",     "int16",   "int32",
                                     "int64", "float16", "bfloat16", "float32", "float64"};
  return concat("tl.", kNames.at(static_cast<std::size_t>(dtype)));
}

std::string filled(const std::string& shape, const Scalar& value, DType type) {
  return concat("tl.full(", shape, ", ", digits_of(value, type), ", ", type_name(type), ')');
}

Code typed_literal(const Scalar& value, DType type) {
  // Triton makes +0 of any zero, and its NaN is positive.
  if (const auto* real = std::get_if<double>(&value); real != nullptr && std::signbit(*real) && !(*real < 0))
    return call("fb.neg", {typed_literal(-*real, type)});
  return {filled("[]", value, type)};
}

Code bare_literal(const Scalar& value, DType type) {
  // Before Triton 3.2 a bare number is an int32 or a normal float32, where it can be.
  bool is_exact = type != DType::Bool;
  if (const auto* whole = std::get_if<std::int64_t>(&value)) {
    is_exact &= Assumptions::of(*whole).fits_32_bits;
  } else if (const double real = std::get<double>(value); real == 0 || std::isnan(real)) {
    is_exact = !std::signbit(real);
  } else {
    is_exact = same_bits(convert(value, DType::Float32), value) && std::abs(real) >= std::numeric_limits<float>::min();
  }
  return is_exact ? number(digits_of(value, type)) : typed_literal(value, type);
}

bool IndexSpeller::is_multiple_of_16(const Atom* symbol) const {
  return symbol != nullptr && symbol->kind == AtomKind::Symbol && parameters[symbol->id].assumed.multiple_of_16;
}

// The specialiser writes such a size as 16 * div(size, 16). Triton is told through the signature.
Code IndexSpeller::term(std::int64_t coefficient, const Term& term) const {
  std::vector<Code> factors;
  for (const AtomPtr& factor : term.factors) {
    const bool is_sixteenth =
        factor->kind == AtomKind::FloorDiv && factor->right == 16 && is_multiple_of_16(factor->left.as_atom());
    if (is_sixteenth && coefficient % 16 == 0) {
      coefficient /= 16;
      factors.push_back((*this)(factor->left));
    } else {
      const Code named = name(*factor);
      factors.push_back(named.empty() ? compound(*factor) : named);
    }
  }
  Code product = coefficient == 1 ? Code() : integer(coefficient);
  for (const Code& factor : factors) product = product.empty() ? factor : infix(product, "*", factor);
  return product;
}

Code IndexSpeller::compound(const Atom& atom) const {
  const Code left = (*this)(atom.left);
  const Code right = (*this)(atom.right);
  if (atom.kind == AtomKind::Min) return call("tl.minimum", {left, right});
  if (atom.kind == AtomKind::Max) return call("tl.maximum", {left, right});
  const Expr divisor = atom.right.substitute([&](const Atom& leaf) -> std::optional<Expr> {
    if (!is_multiple_of_16(&leaf) || leaf.range.low <= 0 || leaf.range.high < 16) return std::nullopt;
    return Expr::symbol(leaf.id, {std::max<std::int64_t>(leaf.range.low, 16), leaf.range.high}, leaf.hint);
  });
  const bool divides = atom.kind == AtomKind::FloorDiv;
  // Triton's division truncates.
  if (divisor.range().low > 0 && proves_le(0, atom.left)) return infix(left, divides ? "//" : "%", right);
  return call(divides ? "fb.floor_div" : "fb.floor_mod", {left, right});
}

Code IndexSpeller::operator()(const Expr& index) const {
  Code sum;
  const auto add = [&](std::int64_t coefficient, const auto& code_of) {
    const bool subtracts = coefficient < 0 && coefficient != std::numeric_limits<std::int64_t>::min();
    const Code code = code_of(subtracts ? -coefficient : coefficient);
    if (coefficient == -1 && code.dims != 0) {
      sum = sum.empty() ? call("fb.minus", {code}) : infix(sum, "+", call("fb.minus", {code}));
    } else {
      sum = !sum.empty() ? infix(sum, subtracts ? "-" : "+", code) : subtracts ? negated(code) : code;
    }
  };
  for (const Term& each : index.terms()) {
    add(each.coefficient, [&](std::int64_t coefficient) { return term(coefficient, each); });
  }
  if (sum.empty()) return integer(index.constant());
  if (index.constant() != 0) add(index.constant(), integer);
  return sum;
}

Code IndexSpeller::holds(const Expr& test) const {
  Expr varying;
  bool falls = true;
  for (const Term& each : test.terms()) {
    if (Expr::of(each).is_size()) continue;
    varying += Expr::of(each);
    falls &= each.coefficient < 0;
  }
  const Expr rest = test - varying;
  if (varying == 0) return infix((*this)(test), ">=", {"0"});
  if (falls) return infix((*this)(-varying), "<", (*this)(rest + 1));
  return infix((*this)(varying), ">=", (*this)(-rest));
}

}  // namespace flyback::triton
