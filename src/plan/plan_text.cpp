#include "plan/plan_text.h"

#include <utility>

#include "support/text.h"

namespace flyback {
namespace {

std::string quote(std::string_view raw) {
  constexpr std::string_view kHex = "0123456789abcdef";
  std::string text = "\"";
  for (const char c : raw) {
    const auto byte = static_cast<unsigned char>(c);
    if (c == '"' || c == '\\') {
      text += concat('\\', c);
    } else if (byte < ' ' || byte > '~') {
      text += concat("\\x", kHex[byte / 16], kHex[byte % 16]);
    } else {
      text += c;
    }
  }
  return text + '"';
}

std::string parameter_text(const Parameter& parameter) {
  std::string text;
  switch (parameter.kind) {
    case Parameter::Kind::Pointer: text = concat(parameter.dtype, '*'); break;
    case Parameter::Kind::Scalar: text = concat(parameter.dtype, " scalar"); break;
    case Parameter::Kind::Size: text = parameter.dtype == DType::Int64 ? "size" : to_string(parameter.dtype); break;
    case Parameter::Kind::Real: text = to_string(parameter.dtype); break;
    case Parameter::Kind::Map: text = concat(parameter.dtype, " map"); break;
    case Parameter::Kind::Reach: text = "reach"; break;
    case Parameter::Kind::Faults: text = "faults"; break;
  }
  if (parameter.written) text += " written";
  if (parameter.assumed.multiple_of_16) text += " x16";
  if (parameter.assumed.equal_to_1) text += " =1";
  if (parameter.assumed.fits_32_bits) text += " 32-bit";
  return text;
}

std::string argument_text(const LaunchArgument& argument) {
  if (argument.buffer < 0) return to_string(argument.value);
  return argument.value == 0 ? concat('b', argument.buffer) : concat('b', argument.buffer, '[', argument.value, ']');
}

struct StepPrinter {
  const CallPrinter& calls;

  std::string operator()(const Allocate& step) const { return concat("allocate b", step.buffer); }
  std::string operator()(const Reuse& step) const { return concat("reuse b", step.from, " as b", step.buffer); }
  std::string operator()(const Release& step) const { return concat("release b", step.buffer); }
  std::string operator()(const MatMul& step) const { return calls.text(step); }
  std::string operator()(const HostCall& step) const { return calls.text(step); }
  std::string operator()(const Launch& step) const {
    std::string text =
        concat("launch k", step.kernel, '(', join(step.arguments, ", ", argument_text), ") work ", step.work);
    if (step.grid_y != 1 || step.grid_z != 1) text += concat(" by ", step.grid_y, " by ", step.grid_z);
    if (step.grain != 1) text += concat(" grain ", step.grain);
    if (step.scratch_bytes != 0) text += concat(" scratch ", step.scratch_bytes);
    return text;
  }
};

}  // namespace

std::string CallPrinter::text(const TensorRef& ref) const {
  return concat(prefix, ref.buffer, own_layout(ref.buffer) == ref.layout ? "" : to_string(ref.layout));
}

std::string CallPrinter::text(const std::vector<Operand>& operands) const {
  const auto show = [&](const Operand& operand) -> std::string {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) return text(*tensor);
    if (const auto* integer = std::get_if<Expr>(&operand)) return to_string(*integer);
    if (const auto* object = std::get_if<ObjectRef>(&operand)) return concat("object ", prefix, object->buffer);
    return "none";
  };
  return concat('(', join(operands, ", ", show), ')');
}

std::string CallPrinter::text(const std::vector<Binding>& bindings) const {
  const auto show = [&](const Binding& binding) -> std::string {
    switch (binding.kind) {
      case Binding::Kind::Tensor: return concat(prefix, binding.buffer);
      case Binding::Kind::Integer: return to_string(binding.integer);
      case Binding::Kind::Real: return concat("real ", binding.integer);
      case Binding::Kind::Object: return concat("object ", prefix, binding.buffer);
      case Binding::Kind::Ignored: break;
    }
    return "_";
  };
  return concat('(', join(bindings, ", ", show), ')');
}

std::string CallPrinter::text(const MatMul& call) const {
  return concat("matmul ", text(call.a), ", ", text(call.b), call.bias ? " bias " + text(*call.bias) : "", " -> ",
                text(call.out), call.allow_tf32 ? " tf32" : "");
}

std::string CallPrinter::text(const HostCall& call) const {
  return concat("call ", quote(call.op), ' ', text(call.operands), " -> ", text(call.results),
                call.callee == -1 ? "" : concat(" callee ", call.callee), call.is_library ? " library" : "");
}

std::string to_string(const Plan& plan) {
  const CallPrinter calls{'b', [&](int id) -> std::optional<Layout> {
                            if (id < 0 || std::cmp_greater_equal(id, plan.buffers.size())) return std::nullopt;
                            return plan.buffers[static_cast<std::size_t>(id)].layout;
                          }};
  std::string text = plan.symbol_count == 0 ? "" : concat("symbols ", plan.symbol_count, '\n');
  for (int id = 0; const Buffer& buffer : plan.buffers) {
    text += concat('b', id++, ": ", buffer.dtype, buffer.layout, ' ', buffer.device, '\n');
  }
  for (int id = 0; const KernelCode& kernel : plan.kernels) {
    text += concat('k', id++, ": ", quote(kernel.name), " (", join(kernel.parameters, ", ", parameter_text), ") ",
                   kernel.device, kernel.block_threads == 0 ? "" : concat(" threads ", kernel.block_threads), '\n');
  }
  text += concat("inputs ", calls.text(plan.inputs), '\n');
  if (plan.multiprocessors_symbol >= 0) text += concat("multiprocessors s", plan.multiprocessors_symbol, '\n');
  if (plan.declared) {
    for (const auto& [margin, said] : plan.declared->conditions)
      text += concat("when ", margin, " >= 0 ", quote(said), '\n');
  }
  for (const Step& step : plan.steps) text += std::visit(StepPrinter{calls}, step) + '\n';
  return concat(text, "outputs ", calls.text(plan.outputs), '\n');
}

}  // namespace flyback
