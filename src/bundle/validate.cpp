#include "bundle/validate.h"

#include <algorithm>
#include <set>
#include <string_view>
#include <utility>

#include "bundle/file.h"
#include "bundle/limits.h"
#include "bundle/printable.h"

namespace flyback {
namespace {

constexpr int kLargestCluster = 16;
constexpr int kLargestBoxSide = 256;
constexpr int kLastMapType = 15;
constexpr int kLastSwizzle = 6;

[[noreturn]] void refuse(std::string_view expected, std::string_view got) {
  throw BundleError(concat("expected ", expected, ", got ", got));
}

void expect_count(std::size_t got, std::size_t expected, std::string_view what) {
  if (got != expected) refuse(concat(expected, " ", what), concat(got));
}

void expect_between(std::int64_t got, std::int64_t least, std::int64_t most, std::string_view what) {
  if (got < least || got > most) refuse(concat(what, " to be from ", least, " to ", most), concat(got));
}

void expect_at_least(std::int64_t got, std::int64_t least, std::string_view what) {
  if (got < least) refuse(concat(what, " to be at least ", least), concat(got));
}

void expect_index(int index, std::size_t count, std::string_view what) {
  if (index < 0 || std::cmp_greater_equal(index, count)) {
    refuse(concat("one of ", count, " ", what), concat("number ", index));
  }
}

template <class T>
const T& item(const std::vector<T>& items, int index, std::string_view what) {
  expect_index(index, items.size(), what);
  return items[index];
}

// Calls `check` with each item and its index, and says in any error which it was.
template <class T, class Check>
void each(const std::vector<T>& items, std::string_view what, const Check& check) {
  for (std::size_t i = 0; i < items.size(); ++i) {
    try {
      check(items[i], i);
    } catch (const BundleError& error) {
      throw BundleError(concat(what, " ", i, ": ", error.what()));
    }
  }
}

void check_rank(std::size_t sizes, std::size_t strides) {
  expect_between(sizes, 0, bundle_limits::kRank, "a rank");
  expect_count(strides, sizes, "strides");
}

void check_names(const std::vector<std::string>& names, std::string_view what) {
  std::set<std::string_view> seen;
  for (const std::string& name : names) {
    if (name.find('\0') != std::string::npos) refuse("a name with no null byte", concat("'", printable(name), "'"));
    if (!seen.insert(name).second)
      refuse(concat(what, " with distinct names"), concat("'", printable(name), "' twice"));
  }
}

void check_weight(const Weight& weight, const std::vector<Storage>& storages) {
  const Storage& storage = item(storages, weight.storage, "storages");
  if (weight.dtype == DType::Other) refuse("a dtype that kernels can read", "another");
  check_rank(weight.sizes.size(), weight.strides.size());
  expect_at_least(weight.offset, 0, "its offset");
  const bool is_empty = std::ranges::count(weight.sizes, 0) > 0;
  std::int64_t last = weight.offset;
  bool overflows = false;
  for (std::size_t d = 0; d < weight.sizes.size(); ++d) {
    expect_at_least(weight.sizes[d], 0, "a size");
    expect_at_least(weight.strides[d], 0, "a stride");
    std::int64_t reach = 0;
    overflows |= __builtin_mul_overflow(weight.sizes[d] - 1, weight.strides[d], &reach);
    overflows |= __builtin_add_overflow(last, reach, &last);
  }
  const std::int64_t room = storage.bytes / bytes_of(weight.dtype);
  if (!is_empty && (overflows || last >= room)) {
    refuse(concat("'", printable(weight.name), "' to lie inside the ", room, " elements of its storage"),
           concat("sizes [", join(weight.sizes), "], strides [", join(weight.strides), "] and offset ", weight.offset));
  }
}

void check_parameter(const Parameter& parameter) {
  using Kind = Parameter::Kind;
  const DType dtype = parameter.dtype;
  const bool is_whole = dtype == DType::Bool || is_integer(dtype) || (dtype >= DType::UInt16 && dtype <= DType::UInt64);
  if (parameter.kind == Kind::Real && !is_float(dtype)) refuse("a float", concat(dtype));
  if (parameter.kind == Kind::Size && !is_whole) refuse("an integer", concat(dtype));
  if (parameter.takes_buffer() && dtype == DType::Other) refuse("a dtype that kernels can read", "another");
  if (parameter.written && !parameter.takes_buffer()) refuse("only tensors to be written", "a number that is");
}

void check_needs(const LaunchNeeds& needs) {
  expect_at_least(needs.shared_bytes, 0, "its shared memory");
  for (const int blocks : needs.cluster) expect_between(blocks, 1, kLargestCluster, "a cluster's side");
  const int blocks = needs.cluster[0] * needs.cluster[1] * needs.cluster[2];
  expect_between(blocks, 1, kLargestCluster, "the blocks in a cluster");
}

void check_map(const TensorMap& map) {
  expect_between(map.sizes.size(), 1, kMostTensorMapDims, "its rank");
  expect_count(map.byte_strides.size(), map.sizes.size() - 1, "strides");
  expect_count(map.box.size(), map.sizes.size(), "sides of its box");
  for (const int side : map.box) expect_between(side, 1, kLargestBoxSide, "a side of its box");
  expect_between(map.element_type, 0, kLastMapType, "its element type");
  expect_between(map.swizzle, 0, kLastSwizzle, "its swizzle");
}

// What a kernel's plan must be, beyond what any plan must. The plan has passed the other checks.
class DeclaredChecker {
 public:
  DeclaredChecker(const Bundle& bundle, const Plan& plan)
      : bundle_(bundle), plan_(plan), is_bound_(plan.symbol_count), may_be_output_(plan.buffers.size()) {}

  void check() {
    expect_between(plan_.symbol_count, 0, bundle_limits::kKernelSymbols, "a kernel's number of symbols");
    expect_count(plan_.input_names.size(), plan_.inputs.size(), "inputs with names");
    if (plan_.multiprocessors_symbol >= 0) is_bound_[plan_.multiprocessors_symbol] = true;
    each(plan_.inputs, "input", [&](const Binding& input, std::size_t index) { check_input(input, index); });
    for (const Binding& input : plan_.inputs) check_bound(input.integer);
    for (const Buffer& buffer : plan_.buffers) {
      check_bound(buffer.layout.sizes);
      check_bound(buffer.layout.strides);
    }
    each(plan_.declared->conditions, "condition",
         [&](const Condition& condition, std::size_t) { check_bound(condition.margin); });
    each(plan_.steps, "step", [&](const Step& step, std::size_t) { check_step(step); });
    each(plan_.outputs, "output", [&](const Operand& output, std::size_t) { check_output(output); });
  }

 private:
  bool bind(const Expr& size) {
    const Atom* atom = size.as_atom();
    const bool is_symbol = atom != nullptr && atom->kind == AtomKind::Symbol;
    if (is_symbol) is_bound_.at(atom->id) = true;
    return is_symbol;
  }

  void check_bound(const Expr& size) const {
    size.for_each_atom([&](const Atom& atom) {
      if (atom.is_leaf() && !is_bound_.at(atom.id)) refuse("only symbols that the inputs give", concat("s", atom.id));
    });
  }

  void check_bound(const std::vector<Expr>& sizes) const {
    for (const Expr& size : sizes) check_bound(size);
  }

  // Its kind, and its rank if it has one.
  static std::pair<Binding::Kind, std::size_t> form_of(const Plan& plan, const Binding& input) {
    return {input.kind, input.kind == Binding::Kind::Tensor ? plan.buffers[input.buffer].layout.sizes.size() : 0};
  }

  void check_input(const Binding& input, std::size_t index) {
    const Plan& first = bundle_.variants.front().plans.front().plan;
    const bool is_output = index >= bundle_.inputs.size();
    if (!is_output && index < first.inputs.size() && form_of(plan_, input) != form_of(first, first.inputs[index])) {
      refuse("the same kind and rank in every plan", "another");
    }
    if (input.kind == Binding::Kind::Tensor) {
      for (const Expr& size : plan_.buffers[input.buffer].layout.sizes) bind(size);
      for (const Expr& stride : plan_.buffers[input.buffer].layout.strides) bind(stride);
    } else if (is_output || input.kind == Binding::Kind::Ignored) {
      refuse(is_output ? "an output to be a tensor" : "a tensor or a number", "something else");
    } else if (!bind(input.integer) && input.kind == Binding::Kind::Real) {
      refuse("a float to be a symbol", "another expression");
    }
  }

  void check_step(const Step& step) {
    if (const auto* allocate = std::get_if<Allocate>(&step)) {
      may_be_output_[allocate->buffer] = true;
    } else if (const auto* release = std::get_if<Release>(&step)) {
      may_be_output_[release->buffer] = false;
    } else if (const auto* launch = std::get_if<Launch>(&step)) {
      check_launch(*launch);
    } else {
      refuse("an allocation, a release or a launch", "another step in a kernel's plan");
    }
  }

  void check_launch(const Launch& launch) const {
    for (const Parameter& parameter : plan_.kernels[launch.kernel].parameters) {
      if (parameter.kind == Parameter::Kind::Scalar || parameter.kind == Parameter::Kind::Faults) {
        refuse("pointers, numbers and tensor maps", "another parameter in a kernel's plan");
      }
    }
    for (const LaunchArgument& argument : launch.arguments) check_bound(argument.value);
    check_bound({launch.work, launch.grid_y, launch.grid_z});
    for (const TensorMap& map : launch.maps) {
      check_bound(map.sizes);
      check_bound(map.byte_strides);
    }
  }

  void check_output(const Operand& output) {
    const auto* tensor = std::get_if<TensorRef>(&output);
    if (tensor == nullptr || !may_be_output_[tensor->buffer] ||
        tensor->layout != plan_.buffers[tensor->buffer].layout) {
      refuse("the whole of an allocation of its own", "something else");
    }
    may_be_output_[tensor->buffer] = false;
  }

  const Bundle& bundle_;
  const Plan& plan_;
  std::vector<bool> is_bound_;       // by symbol
  std::vector<bool> may_be_output_;  // by buffer
};

// The inputs that its caller passes.
std::size_t argument_count(const BundledPlan& bundled) { return bundled.plan.inputs.size() - bundled.weights.size(); }

class PlanChecker {
 public:
  // `depths` has the depth of each earlier plan.
  PlanChecker(const Bundle& bundle, const Variant& variant, const std::vector<int>& depths)
      : bundle_(bundle),
        variant_(variant),
        depths_(depths),
        bundled_(variant.plans[depths.size()]),
        plan_(bundled_.plan),
        device_(variant.target.compute_capability > 0 ? Device::Cuda : Device::Cpu) {}

  // Returns how deeply plans nest in it, itself included.
  int check() {
    each(plan_.buffers, "buffer", [](const Buffer& buffer, std::size_t) {
      check_rank(buffer.layout.sizes.size(), buffer.layout.strides.size());
    });
    each(plan_.inputs, "input", [&](const Binding& input, std::size_t) { check(input); });
    expect_between(plan_.input_names.size(), 0, plan_.inputs.size(), "the number of inputs with names");
    expect_between(bundled_.weights.size(), 0, plan_.inputs.size(), "the number of inputs that are weights");
    each(bundled_.weights, "weight",
         [&](int weight, std::size_t i) { check_weight_input(weight, plan_.inputs[argument_count(bundled_) + i]); });
    each(plan_.kernels, "kernel", [&](const KernelCode& kernel, std::size_t) {
      if (kernel.device != device_) refuse(concat("code for ", device_), concat("code for ", kernel.device));
      check_needs(kernel.needs);
      each(kernel.parameters, "parameter", [](const Parameter& parameter, std::size_t) { check_parameter(parameter); });
    });
    expect_between(plan_.multiprocessors_symbol, -1, device_ == Device::Cuda ? plan_.symbol_count - 1 : -1,
                   "the symbol for multiprocessors");
    if (plan_.declared.has_value() != bundle_.is_kernel()) refuse("a model's plans or a kernel's", "some of each");
    each(plan_.steps, "step",
         [&](const Step& step, std::size_t) { std::visit([&](const auto& kind) { check(kind); }, step); });
    each(plan_.outputs, "output", [&](const Operand& output, std::size_t) { check(output); });
    if (plan_.declared) DeclaredChecker(bundle_, plan_).check();
    expect_between(depth_, 1, bundle_limits::kPlanDepth, "the depth of nested plans");
    return depth_;
  }

 private:
  void check_buffer(int index) const {
    const Buffer& buffer = item(plan_.buffers, index, "buffers");
    if (buffer.dtype == DType::Other)
      refuse(concat("buffer ", index, " to have a dtype that kernels can read"), "another");
    if (buffer.device != device_) {
      refuse(concat("buffer ", index, " to be on ", device_), concat("one on ", buffer.device));
    }
  }

  void check_weight_input(int index, const Binding& input) const {
    const Weight& weight = item(bundle_.weights, index, "weights");
    if (input.kind == Binding::Kind::Ignored) return;
    if (input.kind != Binding::Kind::Tensor) refuse("its input to be a tensor", "an integer");
    const Buffer& buffer = plan_.buffers[input.buffer];
    if (buffer.dtype != weight.dtype) refuse(concat("dtype ", buffer.dtype), concat(weight.dtype));
    expect_count(weight.sizes.size(), buffer.layout.sizes.size(), "dims");
  }

  void check(const Binding& binding) const {
    if (binding.kind == Binding::Kind::Tensor) check_buffer(binding.buffer);
    if (binding.kind == Binding::Kind::Real && !plan_.declared) refuse("a tensor or an integer", "a float");
  }

  void check(const TensorRef& tensor) const {
    check_buffer(tensor.buffer);
    check_rank(tensor.layout.sizes.size(), tensor.layout.strides.size());
  }

  void check(const Operand& operand) const {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) check(*tensor);
  }

  void check(const Allocate& step) const { check_buffer(step.buffer); }
  void check(const Release& step) const { expect_index(step.buffer, plan_.buffers.size(), "buffers"); }

  void check(const Reuse& step) const {
    check_buffer(step.buffer);
    check_buffer(step.from);
  }

  void check(const Launch& launch) const {
    const Specialisation& parameters = item(plan_.kernels, launch.kernel, "kernels").parameters;
    expect_count(launch.arguments.size(), parameters.size(), "arguments");
    each(launch.arguments, "argument", [&](const LaunchArgument& argument, std::size_t i) {
      if (parameters[i].takes_buffer()) {
        check_buffer(argument.buffer);
      } else if (argument.buffer != -1) {
        refuse("no buffer", concat("number ", argument.buffer));
      }
    });
    if (device_ != Device::Cuda && (launch.grid_y != 1 || launch.grid_z != 1)) refuse("no grid on the CPU", "one");
    expect_count(launch.maps.size(), std::ranges::count(parameters, Parameter::Kind::Map, &Parameter::kind),
                 "tensor maps");
    each(launch.maps, "tensor map", [&](const TensorMap& map, std::size_t) {
      if (device_ != Device::Cuda) refuse("a GPU's kernel", "one for the CPU");
      check_map(map);
    });
  }

  void check(const MatMul& product) const {
    const std::size_t rank = product.out.layout.sizes.size();
    expect_between(rank, 2, 3, "the rank of a matrix product");
    for (const TensorRef* matrix : {&product.out, &product.a, &product.b}) {
      check(*matrix);
      expect_count(matrix->layout.sizes.size(), rank, "dims in each matrix");
    }
    if (!product.bias) return;
    check(*product.bias);
    expect_count(product.bias->layout.sizes.size(), 1, "dim in the bias");
  }

  void check(const HostCall& call) {
    each(call.operands, "operand", [&](const Operand& operand, std::size_t) { check(operand); });
    each(call.results, "result", [&](const Binding& result, std::size_t) { check(result); });
    std::visit([&](const auto& routine) { check(routine, call); }, call.routine);
  }

  static const TensorRef& tensor_operand(const HostCall& call, std::size_t index) {
    const auto* tensor = std::get_if<TensorRef>(&call.operands[index]);
    if (tensor == nullptr) refuse(concat("operand ", index, " to be a tensor"), "an integer or nothing");
    return *tensor;
  }

  static void check(std::monostate, const HostCall& call) {
    refuse("a routine", concat(printable(call.op), ", which needs PyTorch"));
  }

  static void check(const Convolution& convolution, const HostCall& call) {
    expect_between(call.operands.size(), 2, 3, "the number of a convolution's operands");
    expect_count(call.results.size(), 1, "result");
    const std::size_t rank = tensor_operand(call, 0).layout.sizes.size();
    expect_between(rank, 4, 5, "the rank of a convolution");
    expect_count(tensor_operand(call, 1).layout.sizes.size(), rank, "dims in the filters");
    expect_at_least(convolution.groups, 1, "the number of groups");
    const auto per_dim = [&](const std::vector<std::int64_t>& values, std::int64_t least, std::string_view what) {
      expect_count(values.size(), rank - 2, concat("values of ", what));
      for (const std::int64_t value : values) expect_at_least(value, least, what);
    };
    per_dim(convolution.stride, 1, "stride");
    per_dim(convolution.padding, 0, "padding");
    per_dim(convolution.dilation, 1, "dilation");
    if (convolution.transposed) per_dim(convolution.output_padding, 0, "output padding");
  }

  void check_sub_plan(int index, std::size_t arguments, std::size_t outputs) {
    expect_index(index, depths_.size(), "earlier plans");
    expect_count(argument_count(variant_.plans[index]), arguments, "inputs in a sub-plan");
    expect_count(variant_.plans[index].plan.outputs.size(), outputs, "outputs in a sub-plan");
    depth_ = std::max(depth_, depths_[index] + 1);
  }

  void check(const Branch& branch, const HostCall& call) {
    expect_at_least(call.operands.size(), 1, "the number of a branch's operands");
    check_sub_plan(branch.if_true, call.operands.size() - 1, call.results.size());
    check_sub_plan(branch.if_false, call.operands.size() - 1, call.results.size());
  }

  void check(const Loop& loop, const HostCall& call) {
    expect_between(call.results.size(), 0, call.operands.size(), "the number of a loop's results");
    check_sub_plan(loop.condition, call.operands.size(), 1);
    check_sub_plan(loop.body, call.operands.size(), call.results.size());
  }

  static void check(const ReadInteger&, const HostCall& call) {
    expect_count(call.operands.size(), 1, "operand");
    expect_count(call.results.size(), 1, "result");
    tensor_operand(call, 0);
  }

  static void check(const ReserveRandom&, const HostCall& call) {
    expect_count(call.operands.size(), 1, "operand");
    expect_count(call.results.size(), 3, "results");
    if (!std::holds_alternative<Expr>(call.operands[0])) refuse("an integer", "a tensor or nothing");
  }

  static void check(const Requirement&, const HostCall& call) {
    expect_at_least(call.operands.size(), 1, "the number of a requirement's operands");
    each(call.operands, "operand", [](const Operand& operand, std::size_t) {
      if (!std::holds_alternative<Expr>(operand)) refuse("an integer", "a tensor or nothing");
    });
  }

  const Bundle& bundle_;
  const Variant& variant_;
  const std::vector<int>& depths_;
  const BundledPlan& bundled_;
  const Plan& plan_;
  Device device_;
  int depth_ = 1;
};

void check_variant(const Bundle& bundle, const Variant& variant) {
  expect_at_least(variant.target.compute_capability, 0, "its compute capability");
  if (bundle.is_kernel()) {
    expect_at_least(variant.target.compute_capability, 1, "a kernel's compute capability");
    expect_count(bundle.storages.size(), 0, "storages beside a kernel");
    expect_count(variant.entries.size(), variant.plans.size(), "entries, one for each of a kernel's plans");
  }
  std::vector<int> depths;
  each(variant.plans, "plan",
       [&](const BundledPlan&, std::size_t) { depths.push_back(PlanChecker(bundle, variant, depths).check()); });
  expect_between(variant.entries.size(), 1, variant.plans.size(), "the number of entries");
  each(variant.entries, "entry", [&](int index, std::size_t) {
    const BundledPlan& entry = item(variant.plans, index, "plans");
    const std::size_t taken = bundle.is_kernel() && entry.plan.outputs.empty() ? bundle.outputs.size() : 0;
    expect_count(argument_count(entry), bundle.inputs.size() + taken, "inputs, one for each name");
    expect_count(entry.plan.outputs.size(), bundle.outputs.size() - taken, "outputs, one for each name");
    each(entry.plan.outputs, "output", [](const Operand& output, std::size_t) {
      if (std::holds_alternative<std::monostate>(output)) refuse("a tensor or an integer", "nothing");
    });
  });
}

}  // namespace

void validate(const Bundle& bundle) {
  check_names(bundle.inputs, "inputs");
  check_names(bundle.outputs, "outputs");
  if (bundle.is_kernel()) {
    std::vector<std::string> names = bundle.inputs;
    names.insert(names.end(), bundle.outputs.begin(), bundle.outputs.end());
    check_names(names, "a kernel's inputs and outputs");
  }
  each(bundle.storages, "storage",
       [](const Storage& storage, std::size_t) { expect_at_least(storage.bytes, 0, "its length"); });
  each(bundle.weights, "weight", [&](const Weight& weight, std::size_t) { check_weight(weight, bundle.storages); });
  expect_at_least(bundle.variants.size(), 1, "the number of variants");
  each(bundle.variants, "variant", [&](const Variant& variant, std::size_t) { check_variant(bundle, variant); });
}

}  // namespace flyback
