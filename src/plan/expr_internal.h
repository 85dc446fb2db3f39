// What the files that implement Expr share.
#pragma once

#include <compare>

#include "plan/expr.h"

namespace flyback {

// A total order that depends on form alone, so that equal inputs print alike in every process.
std::strong_ordering compare(const Expr& a, const Expr& b);
std::strong_ordering compare(const Atom& a, const Atom& b);

// A FloorDiv, Mod, Min or Max as it stands, and the same after simplification.
Expr raw_atom(AtomKind kind, const Expr& left, const Expr& right);
Expr simplified_atom(AtomKind kind, const Expr& left, const Expr& right);

Interval range_of(AtomKind kind, Interval left, Interval right);

// `term` with its factor at `position` left out.
Expr without_factor(const Term& term, std::size_t position);

}  // namespace flyback
