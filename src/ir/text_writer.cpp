#include "ir/text_writer.h"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

#include "support/text.h"

namespace flyback {
namespace {

template <class Float>
std::string shortest(Float value) {
  std::array<char, 32> digits{};
  std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), value).ptr);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

}  // namespace

std::string scalar_text(const Scalar& value, DType dtype) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return std::to_string(*integer);
  const double real = std::get<double>(value);
  if (std::isnan(real)) {
    const std::uint64_t fraction = std::bit_cast<std::uint64_t>(real) % (std::uint64_t{1} << 52);
    const bool is_usual = fraction == std::uint64_t{1} << 51;
    return concat(std::signbit(real) ? "-nan" : "nan", is_usual ? "" : concat('(', fraction, ')'));
  }
  if (compute_type(dtype) == DType::Float32 && same_bits(convert(value, dtype), value)) {
    // The reader goes by way of a double, which in rare cases rounds a float's shortest text to its neighbour.
    std::string text = shortest(static_cast<float>(real));
    double read = 0;
    std::from_chars(text.data(), text.data() + text.size(), read);
    if (same_bits(convert(read, dtype), value)) return text;
  }
  return shortest(real);
}

void SymbolDeclarations::add(const Expr& e) {
  e.for_each_atom([&](const Atom& atom) {
    if (atom.kind != AtomKind::Symbol || lines_.contains(atom.id)) return;
    const auto [low, high] = atom.range;
    lines_[atom.id] = concat('s', atom.id, " in [", low == Interval{}.low ? "-inf" : std::to_string(low), ", ",
                             high == Interval{}.high ? "inf" : std::to_string(high), "] hint ", atom.hint, '\n');
  });
}

std::string SymbolDeclarations::text() const {
  return join(lines_, "", [](const auto& line) { return line.second; });
}

}  // namespace flyback
