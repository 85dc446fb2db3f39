// Reads the text forms that to_string writes; docs/ir.md describes them. A mistake is an InputError that gives its
// line.
#pragma once

#include <span>
#include <string_view>

#include "ir/graph.h"
#include "ir/loop.h"

namespace flyback {

// Neither verifies its result.
Graph parse_graph(std::string_view text);
Kernel parse_kernel(std::string_view text);

// `leaves` holds the Symbol, Axis and Loaded atoms that the text may name.
Expr parse_expr(std::string_view text, std::span<const Expr> leaves = {});

}  // namespace flyback
