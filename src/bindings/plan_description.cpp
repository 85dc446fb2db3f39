#include "bindings/plan_description.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string>
#include <variant>
#include <vector>

#include "support/text.h"

namespace flyback {
namespace {

namespace nb = nanobind;

// In the order of Binding::Kind and Parameter::Kind.
constexpr std::array kBindingKinds{"ignored", "tensor", "integer", "object", "real"};
constexpr std::array kParameterKinds{"pointer", "size", "scalar", "reach", "faults", "real", "map"};

// All the C++ and CUDA that flyback writes declares its entry point so, and no line of Python starts that way.
bool is_c_source(const std::string& source) { return source.find("\nextern \"C\" ") != std::string::npos; }

class Describer {
 public:
  [[nodiscard]] nb::object whole(const Compiled& compiled, const Target& target) const {
    const Plan& plan = compiled.plan;
    nb::list kernels;
    for (std::size_t k = 0; k < plan.kernels.size(); ++k) {
      const KernelCode& code = plan.kernels[k];
      const auto form = compiled.triton_forms.find(static_cast<int>(k));
      const bool has_form = form != compiled.triton_forms.end();
      const bool is_users = !has_form && !is_c_source(compiled.sources[k]);
      kernels.append(make("KernelCode", code.name, code.device, compiled.sources[k], of(code.parameters),
                          code.block_threads, code.needs.shared_bytes, code.needs.cluster, code.needs.is_cooperative,
                          code.needs.starts_early, has_form ? of(form->second) : nb::none(), is_users));
    }
    return make("Plan", plan.symbol_count, plan.multiprocessors_symbol, of(plan.buffers), of(plan.inputs), kernels,
                of(plan.steps), of(plan.outputs),
                target.compute_capability != 0 ? concat("sm_", target.compute_capability) : std::string(),
                to_string(target.isa));
  }

 private:
  template <class... Fields>
  [[nodiscard]] nb::object make(const char* type, const Fields&... fields) const {
    return types_.attr(type)(nb::cast(fields, nb::rv_policy::copy)...);
  }

  template <class T>
  [[nodiscard]] nb::list of(const std::vector<T>& items) const {
    nb::list described;
    for (const T& item : items) described.append(of(item));
    return described;
  }

  template <class... Cases>
  [[nodiscard]] nb::object of(const std::variant<Cases...>& any) const {
    return std::visit([this](const auto& one) { return this->of(one); }, any);
  }

  [[nodiscard]] static nb::object of(std::monostate /*nothing*/) { return nb::none(); }
  [[nodiscard]] static nb::object of(const Expr& size) { return nb::cast(size, nb::rv_policy::copy); }
  [[nodiscard]] nb::object of(const Layout& x) const { return make("Layout", x.sizes, x.strides, x.offset); }
  [[nodiscard]] nb::object of(const Buffer& x) const { return make("Buffer", x.dtype, x.device, of(x.layout)); }
  [[nodiscard]] nb::object of(const TensorRef& x) const { return make("TensorRef", x.buffer, of(x.layout)); }
  [[nodiscard]] nb::object of(const ObjectRef& x) const { return make("ObjectRef", x.buffer); }
  [[nodiscard]] nb::object of(const Allocate& x) const { return make("Allocate", x.buffer); }
  [[nodiscard]] nb::object of(const Reuse& x) const { return make("Reuse", x.buffer, x.from); }
  [[nodiscard]] nb::object of(const Release& x) const { return make("Release", x.buffer); }
  [[nodiscard]] nb::object of(const LaunchArgument& x) const { return make("Argument", x.buffer, x.value); }
  [[nodiscard]] nb::object of(const TensorMap& x) const { return make("TensorMap", x.sizes, x.byte_strides, x.box); }

  [[nodiscard]] nb::object of(const Binding& x) const {
    return make("Binding", kBindingKinds.at(static_cast<std::size_t>(x.kind)), x.buffer, x.integer);
  }

  [[nodiscard]] nb::object of(const Parameter& x) const {
    return make("Parameter", kParameterKinds.at(static_cast<std::size_t>(x.kind)), x.dtype, x.written, x.passed_bytes(),
                x.assumed.multiple_of_16);
  }

  [[nodiscard]] nb::object of(const Launch& x) const {
    return make("Launch", x.kernel, of(x.arguments), std::array{x.work, x.grid_y, x.grid_z}, x.grain, x.scratch_bytes,
                of(x.maps));
  }

  [[nodiscard]] nb::object of(const MatMul& x) const {
    return make("MatMul", of(x.out), of(x.a), of(x.b), x.bias ? of(*x.bias) : nb::none(), x.allow_tf32);
  }

  [[nodiscard]] nb::object of(const HostCall& x) const {
    return make("HostCall", x.callee, x.op, of(x.operands), of(x.results),
                std::holds_alternative<ReserveRandom>(x.routine));
  }

  [[nodiscard]] nb::object of(const TritonForm& x) const {
    nb::list formals;
    for (std::size_t i = 0; i < x.source.formals.size(); ++i) {
      const TritonFormal& formal = x.source.formals[i];
      formals.append(make("Formal", formal.name, of(formal.parameter), formal.block, x.arguments.at(i)));
    }
    return make("TritonForm", formals, x.source.warps, x.source.stages, x.source.asserts);
  }

  nb::module_ types_ = nb::module_::import_("flyback._saving.plan");
};

}  // namespace

nb::object describe_plan(const Compiled& compiled, const Target& target) { return Describer().whole(compiled, target); }

}  // namespace flyback
