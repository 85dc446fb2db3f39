#include "standalone/writes.h"

#include <algorithm>

namespace flyback {
namespace {

PlanWrites writes_of(const Bundle& bundle, const BundledPlan& bundled, const std::vector<PlanWrites>& earlier) {
  const Plan& plan = bundled.plan;
  const std::size_t first_weight = plan.inputs.size() - bundled.weights.size();
  PlanWrites writes{std::vector<bool>(plan.inputs.size())};
  std::vector<std::size_t> input_in(plan.buffers.size(), PlanWrites::kNever);
  for (std::size_t input = 0; input < plan.inputs.size(); ++input) {
    if (plan.inputs[input].kind == Binding::Kind::Tensor) input_in.at(plan.inputs[input].buffer) = input;
  }

  std::size_t at = 0;
  const auto write_state = [&] { writes.first_step_on_state = std::min(writes.first_step_on_state, at); };
  const auto write = [&](int buffer) {
    const std::size_t input = input_in.at(buffer);
    if (input == PlanWrites::kNever) return;
    writes.inputs[input] = true;
    if (input < first_weight) return;
    if (bundle.storages.at(bundle.weights.at(bundled.weights[input - first_weight]).storage).is_state) write_state();
  };
  const auto enter = [&](int sub_plan, const HostCall& call, std::size_t first_operand) {
    const PlanWrites& inner = earlier.at(sub_plan);
    if (inner.first_step_on_state != PlanWrites::kNever) write_state();
    for (std::size_t index = first_operand; index < call.operands.size(); ++index) {
      const auto* tensor = std::get_if<TensorRef>(&call.operands[index]);
      if (tensor != nullptr && inner.inputs.at(index - first_operand)) write(tensor->buffer);
    }
  };

  for (; at < plan.steps.size(); ++at) {
    const Step& step = plan.steps[at];
    if (const auto* launch = std::get_if<Launch>(&step)) {
      const Specialisation& parameters = plan.kernels.at(launch->kernel).parameters;
      for (std::size_t index = 0; index < parameters.size(); ++index) {
        if (parameters[index].written) write(launch->arguments.at(index).buffer);
      }
    } else if (const auto* matmul = std::get_if<MatMul>(&step)) {
      write(matmul->out.buffer);
    } else if (const auto* reuse = std::get_if<Reuse>(&step)) {
      input_in.at(reuse->buffer) = input_in.at(reuse->from);
    } else if (const auto* call = std::get_if<HostCall>(&step)) {
      if (const auto* branch = std::get_if<Branch>(&call->routine)) {
        for (const int sub_plan : {branch->if_true, branch->if_false}) enter(sub_plan, *call, 1);
      } else if (const auto* loop = std::get_if<Loop>(&call->routine)) {
        for (const int sub_plan : {loop->condition, loop->body}) enter(sub_plan, *call, 0);
      }
    }
  }
  return writes;
}

}  // namespace

std::vector<PlanWrites> find_writes(const Bundle& bundle, const Variant& variant) {
  std::vector<PlanWrites> writes;
  for (const BundledPlan& plan : variant.plans) writes.push_back(writes_of(bundle, plan, writes));
  return writes;
}

}  // namespace flyback
