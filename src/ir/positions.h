// Values that depend on their coordinates alone, as expressions of those. Models build their masks out of such values.
#pragma once

#include <functional>
#include <optional>

#include "ir/builder.h"

namespace flyback {

// Whether a comparison of two i64 values has one result everywhere. Nothing if that is not proved.
std::optional<bool> settled_comparison(const GraphBuilder& graph, Op op, NodeId a, NodeId b);

// Whether a float counts as true, as false, or as neither.
using FloatTruth = std::function<std::optional<bool>(double)>;

// An expression that is at least 0 exactly where `x` is true. `x` is a bool, or a choice among constant floats.
std::optional<Expr> margin_of(const GraphBuilder& graph, NodeId x, const FloatTruth& truth);

}  // namespace flyback
