// The classes through which Python builds an AtenGraph.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

// Adds DType, Device, Expr with its functions, ValueRef and AtenGraph.
void bind_graph_builder(nanobind::module_& module);

}  // namespace flyback
