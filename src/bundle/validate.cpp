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
      expect_at_least(kernel.needs.shared_bytes, 0, "its shared memory");
      for (const int blocks : kernel.needs.cluster) expect_between(blocks, 1, kLargestCluster, "a cluster's side");
    });
    expect_between(plan_.multiprocessors_symbol, -1, plan_.symbol_count - 1, "the symbol for multiprocessors");
    if (plan_.declared.has_value() != bundle_.is_kernel()) refuse("a model's plans or a kernel's", "some of each");
    each(plan_.steps, "step",
         [&](const Step& step, std::size_t) { std::visit([&](const auto& kind) { check(kind); }, step); });
    each(plan_.outputs, "output", [&](const Operand& output, std::size_t) { check(output); });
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
      if (parameters[i].kind == Parameter::Kind::Real && !is_float(parameters[i].dtype)) {
        refuse("a float", concat(parameters[i].dtype));
      } else if (parameters[i].takes_buffer()) {
        check_buffer(argument.buffer);
      } else if (argument.buffer != -1) {
        refuse("no buffer", concat("number ", argument.buffer));
      }
    });
    expect_count(launch.maps.size(), std::ranges::count(parameters, Parameter::Kind::Map, &Parameter::kind),
                 "tensor maps");
    each(launch.maps, "tensor map", [&](const TensorMap& map, std::size_t) {
      if (device_ != Device::Cuda) refuse("a GPU's kernel", "one for the CPU");
      expect_between(map.sizes.size(), 1, kMostTensorMapDims, "its rank");
      expect_count(map.byte_strides.size(), map.sizes.size() - 1, "strides");
      expect_count(map.box.size(), map.sizes.size(), "sides of its box");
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
  each(bundle.storages, "storage",
       [](const Storage& storage, std::size_t) { expect_at_least(storage.bytes, 0, "its length"); });
  each(bundle.weights, "weight", [&](const Weight& weight, std::size_t) { check_weight(weight, bundle.storages); });
  expect_at_least(bundle.variants.size(), 1, "the number of variants");
  each(bundle.variants, "variant", [&](const Variant& variant, std::size_t) { check_variant(bundle, variant); });
}

}  // namespace flyback
