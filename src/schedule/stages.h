// From a graph to a program in which each staged value has a kernel of its own.
#pragma once

#include "ir/graph.h"
#include "schedule/program.h"

namespace flyback {

Program make_stages(const Graph& graph);

}  // namespace flyback
