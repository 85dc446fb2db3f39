#include "codegen/c_text.h"

#include <array>
#include <charconv>
#include <cmath>
#include <limits>

namespace flyback {
namespace {

std::string integer_literal(std::int64_t value) {
  // The lowest value's digits do not fit its type.
  if (value == std::numeric_limits<std::int64_t>::min()) return "(-9223372036854775807 - 1)";
  return std::to_string(value);
}

std::string operand_text(const Expr& e, const LeafText& leaf, const DivisionText& divide) {
  const bool is_primary = e.as_atom() != nullptr || (e.is_constant() && e.constant() >= 0);
  return is_primary ? c_index(e, leaf, divide) : concat("(", c_index(e, leaf, divide), ")");
}

std::string atom_text(const Atom& atom, const LeafText& leaf, const DivisionText& divide) {
  if (atom.is_leaf()) return leaf(atom);
  const bool divides = atom.kind == AtomKind::FloorDiv;
  const char* function = atom.kind == AtomKind::Min ? "fb::index_min(" : "fb::index_max(";
  if (divides || atom.kind == AtomKind::Mod) {
    if (atom.right.range().low > 0 && proves_le(0, atom.left)) {
      const std::string left = operand_text(atom.left, leaf, divide);
      const std::string right = operand_text(atom.right, leaf, divide);
      return divide ? divide(atom, left, right) : concat("(", left, divides ? " / " : " % ", right, ")");
    }
    function = divides ? "fb::floor_div(" : "fb::floor_mod(";
  }
  return concat(function, c_index(atom.left, leaf, divide), ", ", c_index(atom.right, leaf, divide), ")");
}

}  // namespace

std::string c_index(const Expr& index, const LeafText& leaf, const DivisionText& divide) {
  std::string text;
  const auto add = [&](std::int64_t coefficient, const std::string& factors) {
    const bool subtracts = !text.empty() && coefficient < 0 && coefficient != std::numeric_limits<std::int64_t>::min();
    if (!text.empty()) text += subtracts ? " - " : " + ";
    const std::string number = integer_literal(subtracts ? -coefficient : coefficient);
    text += factors.empty() ? number : number == "1" ? factors : concat(number, " * ", factors);
  };
  for (const Term& term : index.terms()) {
    add(term.coefficient,
        join(term.factors, " * ", [&](const AtomPtr& atom) { return atom_text(*atom, leaf, divide); }));
  }
  if (index.constant() != 0 || text.empty()) add(index.constant(), "");
  return text;
}

std::string c_guard(const std::vector<Expr>& guard, const LeafText& leaf, const DivisionText& divide) {
  return join(guard, " && ", [&](const Expr& test) { return c_index(test, leaf, divide) + " >= 0"; });
}

std::string c_literal(const Scalar& value, DType type) {
  if (const auto* whole = std::get_if<std::int64_t>(&value)) {
    if (type == DType::Bool) return *whole != 0 ? "true" : "false";
    if (type == DType::Int32 && *whole == std::numeric_limits<std::int32_t>::min()) return "(-2147483647 - 1)";
    return integer_literal(*whole);
  }
  const double number = std::get<double>(value);
  const bool single = type == DType::Float32;
  if (!std::isfinite(number)) {
    return concat(std::signbit(number) ? "-" : "", std::isnan(number) ? "fb::nan<" : "fb::infinity<",
                  single ? "float" : "double", ">()");
  }
  // The shortest digits that read back as the same value.
  std::array<char, 32> digits{};
  char* const last = digits.data() + digits.size();
  const auto result = single ? std::to_chars(digits.data(), last, static_cast<float>(number))
                             : std::to_chars(digits.data(), last, number);
  std::string text(digits.data(), result.ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return single ? text + "f" : text;
}

}  // namespace flyback
