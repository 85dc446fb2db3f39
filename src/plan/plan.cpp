#include "plan/plan.h"

#include <unordered_set>

namespace flyback {

std::vector<Guard> guards_of(const Plan& plan) {
  const auto hash = [](const Guard& guard) { return guard.value.hash() + static_cast<std::size_t>(guard.buffer); };
  const auto equal = [](const Guard& a, const Guard& b) {
    return a.buffer == b.buffer && a.value == b.value && a.assumed == b.assumed;
  };
  std::unordered_set<Guard, decltype(hash), decltype(equal)> seen;
  std::vector<Guard> guards;
  const auto add = [&](const Guard& guard) {
    if (seen.insert(guard).second) guards.push_back(guard);
  };

  // For each buffer, the input or result whose memory it is; -1 for the plan's own allocations, which are aligned.
  std::vector<int> outsider(plan.buffers.size(), -1);
  const auto enter = [&](const std::vector<Binding>& bindings) {
    for (const Binding& binding : bindings) {
      if (binding.kind == Binding::Kind::Tensor) outsider[binding.buffer] = binding.buffer;
    }
  };
  enter(plan.inputs);
  for (const Step& step : plan.steps) {
    if (const auto* call = std::get_if<HostCall>(&step)) enter(call->results);
    if (const auto* reuse = std::get_if<Reuse>(&step)) outsider[reuse->buffer] = outsider[reuse->from];
    const auto* launch = std::get_if<Launch>(&step);
    if (launch == nullptr) continue;
    const Specialisation& parameters = plan.kernels[launch->kernel].parameters;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Assumptions assumed = parameters[i].assumed;
      const auto& [buffer, value] = launch->arguments[i];
      if (assumed == Assumptions{}) continue;
      if (buffer >= 0) {
        if (outsider[buffer] >= 0) add({outsider[buffer], 0, assumed});
      } else if (!value.is_constant() || !assumed.hold_for(value.constant())) {
        add({-1, value, assumed});
      }
    }
  }
  return guards;
}

Facts common(const Facts& a, const Facts& b) {
  Facts both = a;
  for (std::size_t i = 0; i < both.symbols.size(); ++i) {
    both.symbols[i] = i < b.symbols.size() ? a.symbols[i] & b.symbols[i] : Assumptions{};
  }
  for (std::size_t i = 0; i < both.aligned_inputs.size(); ++i) {
    both.aligned_inputs[i] = a.aligned_inputs[i] && i < b.aligned_inputs.size() && b.aligned_inputs[i];
  }
  both.small_indices = a.small_indices && b.small_indices;
  return both;
}

}  // namespace flyback
