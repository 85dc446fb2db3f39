// The reference interpreters. They are slow and plain, and they define what each IR means.
//
// Both verify what they are given. A failed CheckIndex is an IndexError, an integer divisor of 0 or an input that does
// not fit is an InputError, and an access out of bounds is an InternalError.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <variant>
#include <vector>

#include "ir/graph.h"
#include "ir/loop.h"

namespace flyback {

// Runs a kernel in place. `buffers` holds elements in their storage types; it and `symbols` are indexed by id.
void interpret(const Kernel& kernel, const std::vector<std::span<std::byte>>& buffers,
               const std::vector<std::int64_t>& symbols = {});

// A tensor's elements in row-major order, whatever its strides. Those given to a graph are converted to `dtype`.
struct TensorValue {
  DType dtype = DType::Float32;
  std::vector<std::int64_t> sizes;
  std::vector<Scalar> elements;

  friend bool operator==(const TensorValue&, const TensorValue&) = default;
};

// The first case stands for None and for any object.
using GraphValue = std::variant<std::monostate, TensorValue, std::int64_t>;

struct GraphResult {
  std::vector<GraphValue> outputs;     // a view of an updated input shows the new values
  std::map<int, TensorValue> updates;  // by position among the inputs
};

// Gives one value for each of the call's results.
using HostCallback = std::function<std::vector<GraphValue>(const HostCall&, const std::vector<GraphValue>& operands)>;

// Symbols take their values from `inputs` and from host calls' results. An element is computed only when it is needed.
GraphResult interpret(const Graph& graph, const std::vector<GraphValue>& inputs, const HostCallback& host = {});

}  // namespace flyback
