// Bounds on sizes, in a form that is quick to check on every call of a kernel.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "plan/expr.h"

namespace flyback {

using SymbolValues = std::span<const std::int64_t>;

constexpr bool contains(Interval range, std::int64_t value) { return value >= range.low && value <= range.high; }

// A size, with a short way for a constant or a bare symbol.
class Formula {
 public:
  explicit Formula(Expr size);

  [[nodiscard]] const Expr& size() const { return size_; }
  [[nodiscard]] bool is_simple() const { return symbol_ >= 0 || size_.is_constant(); }

  // False if it overflows.
  bool evaluate(SymbolValues symbols, std::int64_t& value) const {
    if (is_simple()) {
      value = symbol_ >= 0 ? symbols[symbol_] : size_.constant();
      return true;
    }
    const std::optional<std::int64_t> exact = size_.evaluate_exactly(symbols);
    value = exact.value_or(0);
    return exact.has_value();
  }

  [[nodiscard]] bool equals(SymbolValues symbols, std::int64_t expected) const {
    std::int64_t value = 0;
    return evaluate(symbols, value) && value == expected;
  }

 private:
  Expr size_;
  int symbol_ = -1;
};

// It holds if any of its bounds does. A size that overflows is out of bounds.
struct Limit {
  struct Bound {
    Formula value;
    Interval range;
    bool multiple_of_16 = false;
  };

  [[nodiscard]] bool holds(SymbolValues symbols) const {
    for (const Bound& bound : bounds) {
      std::int64_t value = 0;
      if (bound.value.evaluate(symbols, value) && contains(bound.range, value) &&
          (!bound.multiple_of_16 || value % 16 == 0)) {
        return true;
      }
    }
    return false;
  }

  std::vector<Bound> bounds;
  Expr subject;  // as it was given
  std::string text;
};

// Gathers limits that are checked in order, and leaves out those that the earlier ones imply.
class LimitList {
 public:
  // That `margin` is at least 0.
  void add_condition(const Expr& margin, const std::string& text);
  // That `value` lies in `range`, and that working it out does not overflow.
  void add_range(const Expr& value, Interval range, const std::string& text);
  void add_multiple_of_16(const Expr& value, const std::string& text);

  [[nodiscard]] const std::vector<Limit>& all() const { return limits_; }

 private:
  void add(Limit limit);
  [[nodiscard]] bool is_implied(const Limit::Bound& bound) const;
  // Nothing if it may overflow.
  [[nodiscard]] std::optional<Interval> known_range(const Expr& size) const;
  [[nodiscard]] std::optional<Interval> known_range(const Atom& atom) const;

  std::vector<Limit> limits_;
  std::map<int, Interval> narrowed_;  // by symbol
};

}  // namespace flyback
