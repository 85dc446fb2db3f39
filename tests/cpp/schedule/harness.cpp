#include "harness.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <random>
#include <sstream>

#include "ir/interpret.h"
#include "ir/parse.h"
#include "schedule/combos.h"
#include "schedule/elide_copies.h"
#include "schedule/fusion.h"
#include "schedule/split_reductions.h"
#include "schedule/stages.h"
#include "support/error.h"

namespace flyback {
namespace {

using Symbols = std::vector<std::int64_t>;

// The place of each element, in row-major order.
std::vector<std::int64_t> places(const Layout& layout, const Symbols& symbols) {
  std::vector<std::int64_t> found{layout.offset.evaluate(symbols)};
  for (std::size_t dim = 0; dim < layout.sizes.size(); ++dim) {
    const std::int64_t size = layout.sizes[dim].evaluate(symbols);
    const std::int64_t stride = layout.strides[dim].evaluate(symbols);
    std::vector<std::int64_t> longer;
    for (const std::int64_t place : found) {
      for (std::int64_t at = 0; at < size; ++at) longer.push_back(place + at * stride);
    }
    found = std::move(longer);
  }
  return found;
}

TensorValue with_no_elements(DType dtype, const Layout& layout, const Symbols& symbols) {
  TensorValue value{dtype, {}, {}};
  for (const Expr& size : layout.sizes) value.sizes.push_back(size.evaluate(symbols));
  return value;
}

std::vector<GraphValue> make_inputs(const Graph& graph, const Symbols& symbols) {
  std::minstd_rand random(1);
  std::vector<GraphValue> inputs;
  for (const Binding& input : graph.inputs) {
    const Node& node = graph[input.buffer];
    TensorValue value = with_no_elements(node.dtype, node.layout(), symbols);
    value.elements.resize(product(node.sizes).evaluate(symbols));
    for (Scalar& element : value.elements) {
      const auto number = static_cast<std::int64_t>(random() % 9);
      element = is_float(node.dtype) ? Scalar(static_cast<double>(number - 4)) : Scalar(number % 3);
    }
    inputs.emplace_back(std::move(value));
  }
  return inputs;
}

TensorValue negated(TensorValue value) {
  for (Scalar& element : value.elements) element = -std::get<double>(element);
  return value;
}

// Follows the memory steps if there are any, so that a buffer used outside its life has no memory to access.
class Machine {
 public:
  Machine(const Program& program, const Symbols& symbols)
      : program_(program), symbols_(symbols), memory_(program.buffers.size()) {}

  GraphResult run(const std::vector<GraphValue>& inputs, const std::vector<MemorySteps>& steps) {
    for (int buffer = 0; steps.empty() && buffer < std::ssize(memory_); ++buffer) allocate(buffer);
    for (std::size_t i = 0; i < inputs.size(); ++i) fill(program_.inputs[i].buffer, std::get<TensorValue>(inputs[i]));
    const std::vector<Memory> at_start = memory_;
    for (std::size_t t = 0; t <= program_.tasks.size(); ++t) {
      if (!steps.empty()) follow(steps[t].before);
      // A combo's parts run at once, so they must be right in another order than the program's.
      const std::size_t first = t;
      while (t + 1 < program_.tasks.size() && program_.tasks[t + 1].shares_launch) ++t;
      for (std::size_t part = std::min(t + 1, program_.tasks.size()); part-- > first;) perform(program_.tasks[part]);
      if (!steps.empty()) follow(steps[t].after);
    }
    GraphResult result;
    for (const Operand& output : program_.outputs) result.outputs.emplace_back(read(std::get<TensorRef>(output)));
    memory_ = at_start;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const int buffer = program_.inputs[i].buffer;
      result.updates[i] = read({buffer, program_.buffers[buffer].layout});
    }
    return result;
  }

 private:
  using Memory = std::shared_ptr<std::vector<std::byte>>;

  // Fresh memory holds NaNs.
  void allocate(int buffer) {
    const ProgramBuffer& about = program_.buffers[buffer];
    const std::int64_t span =
        product(about.layout.sizes).evaluate(symbols_) == 0 ? 0 : span_of(about.layout).evaluate(symbols_);
    memory_[buffer] = std::make_shared<std::vector<std::byte>>(span * bytes_of(about.dtype), std::byte{0xff});
  }

  template <class T>
  T& element(int buffer, std::int64_t place) {
    FLYBACK_ASSERT(memory_[buffer] != nullptr, "b", buffer, " has no memory");
    return *reinterpret_cast<T*>(&memory_[buffer]->at(place * sizeof(T)));
  }

  void fill(int buffer, const TensorValue& value) {
    allocate(buffer);
    auto next = value.elements.begin();
    for (const std::int64_t place : places(program_.buffers[buffer].layout, symbols_)) {
      if (is_float(value.dtype)) {
        element<float>(buffer, place) = static_cast<float>(std::get<double>(*next++));
      } else {
        element<std::int64_t>(buffer, place) = std::get<std::int64_t>(*next++);
      }
    }
  }

  TensorValue read(const TensorRef& tensor) {
    TensorValue value = with_no_elements(program_.buffers[tensor.buffer].dtype, tensor.layout, symbols_);
    for (const std::int64_t place : places(tensor.layout, symbols_)) {
      value.elements.push_back(is_float(value.dtype) ? Scalar(double{element<float>(tensor.buffer, place)})
                                                     : Scalar(element<std::int64_t>(tensor.buffer, place)));
    }
    return value;
  }

  void follow(const std::vector<Step>& steps) {
    for (const Step& step : steps) {
      if (const auto* fresh = std::get_if<Allocate>(&step)) allocate(fresh->buffer);
      if (const auto* reuse = std::get_if<Reuse>(&step)) memory_[reuse->buffer] = std::move(memory_[reuse->from]);
      if (const auto* release = std::get_if<Release>(&step)) memory_[release->buffer].reset();
    }
  }

  void perform(const Task& task) {
    if (const Kernel* kernel = task.kernel()) {
      std::vector<std::span<std::byte>> buffers;
      for (const Memory& memory : memory_) buffers.push_back(memory ? std::span(*memory) : std::span<std::byte>());
      return interpret(*kernel, buffers, symbols_);
    }
    const auto& call = std::get<HostCall>(task.work);
    const auto& operand = std::get<TensorRef>(call.operands[0]);
    if (call.op == "negate") return fill(call.results[0].buffer, negated(read(operand)));
    memory_[call.results[0].buffer] = memory_[operand.buffer];
  }

  const Program& program_;
  const Symbols& symbols_;
  std::vector<Memory> memory_;
};

struct Reference {
  Symbols symbols;
  std::vector<GraphValue> inputs;
  GraphResult result;
};

Reference run_graph(const Graph& graph, const Symbols& symbols) {
  Reference reference{symbols, make_inputs(graph, symbols), {}};
  reference.result =
      interpret(graph, reference.inputs, [](const HostCall& call, const std::vector<GraphValue>& operands) {
        return std::vector{call.op == "negate" ? negated(std::get<TensorValue>(operands[0])) : operands[0]};
      });
  for (int i = 0; i < std::ssize(reference.inputs); ++i) {
    reference.result.updates.try_emplace(i, std::get<TensorValue>(reference.inputs[i]));
  }
  return reference;
}

}  // namespace

int Scheduled::kernels() const {
  return static_cast<int>(std::ranges::count_if(program.tasks, [](const Task& task) { return task.kernel(); }));
}

int Scheduled::launches() const {
  return kernels() - static_cast<int>(std::ranges::count_if(program.tasks, &Task::shares_launch));
}

std::vector<std::string> Scheduled::refusals() const {
  std::vector<std::string> all;
  for (const Task& task : program.tasks) all.insert(all.end(), task.refusals.begin(), task.refusals.end());
  return all;
}

Scheduled check_passes(const Graph& graph, const std::vector<Symbols>& runs) {
  std::vector<Reference> references;
  references.reserve(runs.size());
  for (const Symbols& symbols : runs) references.push_back(run_graph(graph, symbols));
  Scheduled scheduled;
  Program& program = scheduled.program;
  const auto check = [&](const char* pass) {
    for (const Reference& reference : references) {
      const GraphResult got = Machine(program, reference.symbols).run(reference.inputs, scheduled.memory);
      EXPECT_TRUE(got.outputs == reference.result.outputs && got.updates == reference.result.updates)
          << "wrong values after " << pass << ":\n"
          << to_string(program);
    }
  };
  program = make_stages(graph);
  scheduled.staged_tasks = program.tasks.size();
  check("make_stages");
  elide_copies(program);
  check("elide_copies");
  split_reductions(program, {.compute_capability = 80});  // with no clusters, far shorter rows are split
  check("split_reductions");
  fuse(program);
  check("fuse");
  form_combos(program);
  check("form_combos");
  scheduled.memory = plan_memory(program);
  check("plan_memory");
  return scheduled;
}

Scheduled check_passes(std::string_view graph, const std::vector<Symbols>& runs) {
  return check_passes(parse_graph(graph), runs);
}

std::vector<int> declared_bytes(const std::string& source, const std::string& name) {
  const std::size_t start = source.rfind(name + "(") + name.size() + 1;
  std::istringstream list(source.substr(start, source.find(')', start) - start));
  std::vector<int> bytes;
  for (std::string parameter; std::getline(list, parameter, ',');) {
    bytes.push_back(parameter.find('*') != std::string::npos || parameter.find("64") != std::string::npos ? 8 : 4);
  }
  return bytes;
}

}  // namespace flyback
