#include "triton/declared.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <utility>
#include <variant>

#include "plan/integer.h"
#include "support/error.h"
#include "triton/link.h"

namespace flyback {
namespace {

using Kind = Parameter::Kind;

Expr margin_of_equality(const Expr& a, const Expr& b) { return min(a - b, b - a); }

// At least 0 where the stride of `dim` addresses nothing.
Expr margin_of_idle_stride(const Shape& sizes, std::size_t dim) {
  Expr margin = 1 - sizes[dim];
  for (std::size_t other = 0; other < sizes.size(); ++other) {
    if (other != dim) margin = max(margin, -sizes[other]);
  }
  return margin;
}

const Atom* as_symbol(const Expr& e) {
  const Atom* atom = e.as_atom();
  return atom != nullptr && atom->kind == AtomKind::Symbol ? atom : nullptr;
}

class Conditions {
 public:
  void require(Expr margin, std::string text) {
    if (proves_le(0, margin) || std::ranges::count(all_, margin, &Condition::margin) > 0) return;
    all_.push_back({std::move(margin), std::move(text)});
  }

  [[nodiscard]] const std::vector<Condition>& all() const { return all_; }

 private:
  std::vector<Condition> all_;
};

const DeclaredOperand& tensor_of(const DeclaredVariant& variant, const DeclaredArgument& argument) {
  const auto index = static_cast<std::size_t>(argument.tensor);
  return index < variant.inputs.size() ? variant.inputs[index] : variant.outputs.at(index - variant.inputs.size());
}

// Whether its form shows it, or a condition such as N % 32 == 0 does.
bool is_multiple_of_16(const Expr& value, const std::vector<Condition>& conditions) {
  return is_multiple(value, 16) || std::ranges::any_of(conditions, [&](const Condition& condition) {
           const Expr negated = -condition.margin;
           const Atom* rest = negated.as_atom();
           return rest != nullptr && rest->kind == AtomKind::Mod && rest->right.range().low > 0 &&
                  is_multiple(rest->right, 16) && is_multiple(value, rest->left);
         });
}

Parameter parameter_of(const DeclaredVariant& variant, const DeclaredArgument& argument) {
  if (argument.kind == Kind::Real) return {Kind::Real, argument.annotation.value_or(DType::Float32), false, {}};
  if (argument.kind != Kind::Size) {
    const DeclaredOperand& tensor = tensor_of(variant, argument);
    const bool is_aligned = argument.kind == Kind::Map || argument.allowed.multiple_of_16;
    return {argument.kind, tensor.dtype, tensor.written, {.multiple_of_16 = is_aligned}};
  }
  const Expr& value = argument.value;
  const Assumptions expected = value.is_constant()
                                   ? Assumptions::of(value.constant())
                                   : Assumptions{is_multiple_of_16(value, variant.conditions), false, true};
  Assumptions assumed = expected & argument.allowed;
  assumed.multiple_of_16 |= argument.asked.multiple_of_16;
  assumed.equal_to_1 |= argument.asked.equal_to_1;
  // An annotation fixes the type, which folding or narrowing would change.
  if (argument.annotation) assumed = {.multiple_of_16 = assumed.multiple_of_16 && argument.annotation != DType::Bool};
  return {Kind::Size, argument.annotation.value_or(DType::Int64), false, assumed};
}

// The values that a Size can pass.
Interval range_of(const Parameter& parameter) {
  const DType dtype = parameter.assumed.fits_32_bits ? DType::Int32 : parameter.dtype;
  if (dtype == DType::Bool) return {0, 1};
  if (dtype == DType::Int64) return {};
  if (dtype == DType::UInt64) return {.low = 0};
  const std::int64_t count = std::int64_t{1} << (8 * bytes_of(dtype));
  const bool is_unsigned = dtype == DType::UInt8 || dtype == DType::UInt16 || dtype == DType::UInt32;
  return is_unsigned ? Interval{0, count - 1} : Interval{-count / 2, count / 2 - 1};
}

// The runtime guards the parameter's assumptions by itself. These say the same in the user's names, and add its range.
void require_of_integer(const DeclaredArgument& argument, const Parameter& parameter, Conditions& conditions) {
  const Expr& value = argument.value;
  const std::string subject = concat("argument '", argument.name, "'");
  if (argument.asked.equal_to_1) conditions.require(margin_of_equality(value, 1), concat(subject, " to be 1"));
  if (argument.asked.multiple_of_16) conditions.require(-mod(value, 16), concat(subject, " to be a multiple of 16"));
  if (parameter.assumed.equal_to_1) return;
  const auto [low, high] = range_of(parameter);
  if (high != Interval().high) {
    conditions.require(min(value - low, high - value), argument.annotation
                                                           ? concat(subject, " to be from ", low, " to ", high)
                                                           : concat(subject, " to fit in 32 bits"));
  } else if (low == 0) {
    conditions.require(value, concat(subject, " not to be negative"));
  }
}

// A stride that is a bare symbol is whatever the caller's tensor has.
void require_no_broadcast(const DeclaredOperand& tensor, Conditions& conditions) {
  const auto& [sizes, strides, offset] = tensor.layout;
  for (std::size_t dim = 0; tensor.written && dim < sizes.size(); ++dim) {
    if (as_symbol(strides[dim]) == nullptr || std::ranges::count(sizes, strides[dim]) > 0) continue;
    conditions.require(max(strides[dim] - 1, margin_of_idle_stride(sizes, dim)),
                       concat("stride ", dim, " of '", tensor.name, "' not to be 0, since the kernel writes there"));
  }
}

// Narrows `ranges` by the parts of a margin that are linear in one symbol.
void narrow(const Expr& margin, std::map<int, Interval>& ranges) {
  if (const Atom* both = margin.as_atom(); both != nullptr && both->kind == AtomKind::Min) {
    narrow(both->left, ranges);
    narrow(both->right, ranges);
  }
  if (margin.terms().size() != 1 || margin.terms()[0].factors.size() != 1) return;
  const std::int64_t slope = margin.terms()[0].coefficient;
  const Atom& atom = *margin.terms()[0].factors[0];
  if (atom.kind != AtomKind::Symbol || std::min(slope, margin.constant()) == Interval().low) return;
  Interval& range = ranges.try_emplace(atom.id, atom.range).first->second;
  if (slope > 0) {
    range.low = std::max(range.low, -integer::floor_div(margin.constant(), slope));
  } else {
    range.high = std::min(range.high, integer::floor_div(margin.constant(), -slope));
  }
}

void refuse_if_impossible(const std::vector<Condition>& conditions) {
  const auto refuse = [](const Condition& condition, const char* ending) {
    throw InputError(concat("the variant can never apply: it needs ", condition.text, ending));
  };
  std::map<int, Interval> ranges;
  for (const Condition& condition : conditions) {
    if (proves_lt(condition.margin, 0)) refuse(condition, ", which cannot hold");
    narrow(condition.margin, ranges);
    if (std::ranges::any_of(ranges, [](const auto& entry) { return entry.second.low > entry.second.high; })) {
      refuse(condition, ", which its other conditions rule out");
    }
  }
  const auto narrowed = [&](const Atom& atom) -> std::optional<Expr> {
    const auto found = ranges.find(atom.id);
    if (found == ranges.end()) return std::nullopt;
    const Interval range = found->second;
    return range.low == range.high ? Expr(range.low) : Expr::symbol(-1 - atom.id, range, range.low);
  };
  for (const Condition& condition : conditions) {
    if (condition.margin.substitute(narrowed).range().high < 0) {
      refuse(condition, ", which its other conditions rule out");
    }
  }
}

// The variant with contiguous outputs, whose free strides are then known.
DeclaredVariant with_contiguous_outputs(DeclaredVariant variant) {
  std::map<int, std::optional<Expr>> values;  // nothing for a symbol that stays
  values.emplace(variant.multiprocessors_symbol, std::nullopt);
  const auto keep = [&](const Expr& e) {
    if (const Atom* symbol = as_symbol(e)) values.emplace(symbol->id, std::nullopt);
  };
  for (const DeclaredOperand& input : variant.inputs) {
    keep(input.value);
    std::ranges::for_each(input.layout.sizes, keep);
    std::ranges::for_each(input.layout.strides, keep);
  }
  for (DeclaredOperand& output : variant.outputs) {
    const Shape& sizes = output.layout.sizes;
    const std::vector<Expr> declared = std::exchange(output.layout.strides, contiguous_strides(sizes));
    for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
      const Expr& stride = output.layout.strides[dim];
      if (const Atom* symbol = as_symbol(declared[dim])) values.emplace(symbol->id, stride);
      variant.conditions.push_back({max(margin_of_equality(declared[dim], stride), margin_of_idle_stride(sizes, dim)),
                                    concat("'", output.name, "' to be passed, as it is not declared contiguous")});
    }
  }
  const auto settle = [&](Expr& e) { e = e.substitute([&](const Atom& atom) { return values.at(atom.id); }); };
  for (DeclaredArgument& argument : variant.arguments) settle(argument.value);
  for (Condition& condition : variant.conditions) settle(condition.margin);
  std::ranges::for_each(variant.grid, settle);
  return variant;
}

// One of a variant's two plans.
class Planner {
 public:
  Planner(const DeclaredVariant& variant, bool allocates)
      : variant_(allocates ? with_contiguous_outputs(variant) : variant) {
    plan_.symbol_count = variant_.symbol_count;
    plan_.multiprocessors_symbol = variant_.multiprocessors_symbol;
    for (const auto& [margin, text] : variant_.conditions) conditions_.require(margin, text);
    for (const DeclaredOperand& input : variant_.inputs) add_input(input);
    for (const DeclaredOperand& output : variant_.outputs) {
      for (std::size_t dim = 0; dim < output.layout.sizes.size(); ++dim) {
        conditions_.require(output.layout.sizes[dim],
                            concat("size ", dim, " of '", output.name, "' not to be negative"));
      }
      allocates ? add_output(output) : add_input(output);
    }
    for (std::size_t axis = 0; axis < variant_.grid.size(); ++axis) {
      conditions_.require(variant_.grid[axis], concat("a grid that is not negative along ", "xyz"[axis]));
    }
  }

  [[nodiscard]] const std::vector<Condition>& conditions() const { return conditions_.all(); }

  // Adds the conditions of the arguments.
  TritonCall call(const Specialisation& parameters) {
    TritonCall call{.arguments = {}, .grid = variant_.grid};
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const DeclaredArgument& argument = variant_.arguments[index];
      const Parameter& parameter = parameters[index];
      const int buffer = parameter.takes_buffer() ? buffers_.at(argument.tensor) : -1;
      call.arguments.push_back({argument.name, parameter, {buffer, argument.value}});
      if (parameter.kind == Kind::Size) require_of_integer(argument, parameter, conditions_);
      if (parameter.kind == Kind::Map) describe(plan_.buffers[buffer].layout, call.arguments.back());
    }
    return call;
  }

  void launch(const Specialisation& parameters, const TritonBinary& binary, const Target& target) {
    LinkedTriton linked =
        link_triton(binary, call(parameters), target, [&](Buffer buffer) { return add_buffer(std::move(buffer)); });
    for (auto& [margin, text] : linked.conditions) conditions_.require(std::move(margin), std::move(text));
    for (const Operand& output : plan_.outputs) plan_.steps.emplace_back(Allocate{std::get<TensorRef>(output).buffer});
    for (const int buffer : linked.scratch_buffers) plan_.steps.emplace_back(Allocate{buffer});
    linked.launch.kernel = 0;
    plan_.kernels.push_back(std::move(linked.code));
    plan_.steps.emplace_back(std::move(linked.launch));
    for (const int buffer : linked.scratch_buffers) plan_.steps.emplace_back(Release{buffer});
  }

  Plan finish() && {
    plan_.declared = {variant_.name, conditions_.all()};
    return std::move(plan_);
  }

 private:
  int add_buffer(Buffer buffer) {
    plan_.buffers.push_back(std::move(buffer));
    return static_cast<int>(plan_.buffers.size()) - 1;
  }

  void add_input(const DeclaredOperand& input) {
    const bool is_tensor = input.kind == Binding::Kind::Tensor;
    buffers_.push_back(is_tensor ? add_buffer({input.dtype, Device::Cuda, input.layout}) : -1);
    plan_.inputs.push_back({input.kind, buffers_.back(), input.value});
    plan_.input_names.push_back(input.name);
    require_no_broadcast(input, conditions_);
  }

  void add_output(const DeclaredOperand& output) {
    buffers_.push_back(add_buffer({output.dtype, Device::Cuda, output.layout}));
    plan_.outputs.emplace_back(TensorRef{buffers_.back(), output.layout});
  }

  void describe(const Layout& layout, TritonArgument& descriptor) {
    descriptor.sizes = layout.sizes;
    descriptor.strides = layout.strides;
    if (layout.sizes.empty() || layout.strides.back().is_constant()) return;  // for the linker to judge
    conditions_.require(max(margin_of_equality(layout.strides.back(), 1), 1 - layout.sizes.back()),
                        concat("the last stride of the descriptor ", descriptor.name, " to be 1"));
    descriptor.strides.back() = 1;
  }

  DeclaredVariant variant_;
  Plan plan_;
  Conditions conditions_;
  std::vector<int> buffers_;  // of each input and then each output
};

template <class AddSteps>
std::vector<Plan> both_forms(const DeclaredVariant& variant, const AddSteps& add_steps) {
  std::vector<Plan> plans;
  for (const bool allocates : {true, false}) {
    if (allocates && variant.outputs.empty()) continue;
    Planner planner(variant, allocates);
    add_steps(planner);
    if (!allocates) refuse_if_impossible(planner.conditions());
    plans.push_back(std::move(planner).finish());
  }
  return plans;
}

}  // namespace

// What is proved of outputs that the caller gives holds of contiguous ones too, so both plans share this.
Specialisation specialisation_of(const DeclaredVariant& variant) {
  Specialisation parameters;
  for (const DeclaredArgument& argument : variant.arguments) parameters.push_back(parameter_of(variant, argument));
  Planner planner(variant, false);
  planner.call(parameters);
  refuse_if_impossible(planner.conditions());
  return parameters;
}

std::vector<Plan> plans_of(const DeclaredVariant& variant, const TritonBinary& binary, const Target& target) {
  const Specialisation parameters = specialisation_of(variant);
  return both_forms(variant, [&](Planner& planner) { planner.launch(parameters, binary, target); });
}

std::vector<Plan> plans_to_ask(const DeclaredVariant& variant) {
  return both_forms(variant, [](Planner&) {});
}

}  // namespace flyback
