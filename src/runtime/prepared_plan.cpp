#include "runtime/prepared_plan.h"

#include <algorithm>
#include <utility>

#include "runtime/cpu/loader.h"
#include "support/error.h"

namespace flyback {
namespace {

// Work below these takes some tens of microseconds at most, which is not worth handing over the host's lock for.
constexpr double kLongKernelElements = 1 << 15;
constexpr double kLongMatMulProducts = 1 << 18;
constexpr std::size_t kLongGpuSteps = 8;
constexpr std::ptrdiff_t kFewestPooled = 16;
constexpr std::int64_t kPooledBytes = 64;  // of each: a cache line, so that no two threads write to one

double typical_elements(const Layout& layout) {
  double elements = 1;
  for (const Expr& size : layout.sizes) elements *= static_cast<double>(size.hint());
  return elements;
}

std::vector<const TensorRef*> tensors_of(const MatMul& matmul) {
  std::vector<const TensorRef*> tensors{&matmul.out, &matmul.a, &matmul.b};
  if (matmul.bias) tensors.push_back(&*matmul.bias);
  return tensors;
}

// Host calls do not say what they write, but one with no results can only be there for that.
std::vector<BufferDemands> find_accesses(const Plan& plan) {
  std::vector<BufferDemands> demands(plan.buffers.size());
  for (const Step& step : plan.steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) {
      const Specialisation& parameters = plan.kernels.at(launch->kernel).parameters;
      FLYBACK_ASSERT(parameters.size() == launch->arguments.size(), "a launch needs an argument for each parameter");
      for (std::size_t index = 0; index < parameters.size(); ++index) {
        if (launch->arguments[index].buffer < 0) continue;
        BufferDemands& demanded = demands.at(launch->arguments[index].buffer);
        demanded.accessed = true;
        demanded.written |= parameters[index].written;
        demanded.written_by_kernel |= parameters[index].written;
      }
    } else if (const auto* matmul = std::get_if<MatMul>(&step)) {
      for (const TensorRef* tensor : tensors_of(*matmul)) demands.at(tensor->buffer).accessed = true;
      demands.at(matmul->out.buffer).written = true;
    } else if (const auto* reuse = std::get_if<Reuse>(&step)) {
      demands.at(reuse->from).accessed = true;
    } else if (const auto* call = std::get_if<HostCall>(&step)) {
      for (const Operand& operand : call->operands) {
        if (const auto* tensor = std::get_if<TensorRef>(&operand)) {
          demands.at(tensor->buffer).written |= call->results.empty();
          demands.at(tensor->buffer).only_returned = false;
          demands.at(tensor->buffer).accessed |= is_gpu_convolution(plan, *call);
        }
      }
    }
  }
  for (const Operand& output : plan.outputs) {
    if (const auto* tensor = std::get_if<TensorRef>(&output)) {
      demands.at(tensor->buffer).only_returned &= tensor->layout == plan.buffers[tensor->buffer].layout;
    }
  }
  for (BufferDemands& demanded : demands) demanded.only_returned &= !demanded.accessed;
  return demands;
}

// Which buffers hold memory that the host sees as a tensor, then or after it is reused.
std::vector<bool> find_host_tensors(const Plan& plan) {
  std::vector<bool> seen(plan.buffers.size());
  const auto see = [&](const std::vector<Operand>& operands) {
    for (const Operand& operand : operands) {
      if (const auto* tensor = std::get_if<TensorRef>(&operand)) seen.at(tensor->buffer) = true;
      if (const auto* object = std::get_if<ObjectRef>(&operand)) seen.at(object->buffer) = true;
    }
  };
  see(plan.outputs);
  for (auto step = plan.steps.rbegin(); step != plan.steps.rend(); ++step) {
    if (const auto* call = std::get_if<HostCall>(&*step)) {
      if (!is_gpu_convolution(plan, *call)) see(call->operands);
    } else if (const auto* reuse = std::get_if<Reuse>(&*step)) {
      if (seen.at(reuse->buffer)) seen.at(reuse->from) = true;
    } else if (const auto* matmul = std::get_if<MatMul>(&*step)) {
      if (plan.buffers.at(matmul->out.buffer).device != Device::Cpu) continue;
      for (const TensorRef* tensor : tensors_of(*matmul)) seen.at(tensor->buffer) = true;
    }
  }
  return seen;
}

class Preparer {
 public:
  Preparer(PreparedPlan& program, int cuda_device)
      : program_(program),
        plan_(*program.plan),
        cuda_device_(cuda_device),
        demands_(find_accesses(plan_)),
        is_host_tensor_(find_host_tensors(plan_)),
        is_held_(plan_.buffers.size()),
        allocated_as_(plan_.buffers.size()) {}

  void prepare_all() {
    if (plan_.multiprocessors_symbol >= 0) open_gpu();
    const std::vector<Guard> guards = guards_of(plan_);
    for (const Guard& guard : guards) {
      if (guard.buffer >= 0 && guard.assumed.multiple_of_16) demands_.at(guard.buffer).aligned = true;
    }
    program_.inputs.emplace(intake(nullptr));
    program_.writes_inputs =
        !plan_.declared && std::ranges::any_of(program_.inputs->entries(), [](const Intake::Entry& input) {
          return input.demands.written_by_kernel;
        });
    for (const Guard& guard : guards) {
      if (guard.buffer < 0) program_.size_guards.push_back({slot(guard.value), guard.assumed});
    }
    has_pool_ = is_pool_worthwhile();
    for (const Step& step : plan_.steps) {
      program_.steps.push_back(std::visit([&](const auto& kind) { return prepare(kind); }, step));
    }
    prepare_outputs();
    for (std::size_t buffer = 0; buffer < is_held_.size(); ++buffer) {
      if (is_held_[buffer]) program_.unreleased.push_back(static_cast<int>(buffer));
    }
    program_.gpu_work_is_long = gpu_steps_ >= kLongGpuSteps;
  }

 private:
  [[nodiscard]] bool suits_pool(const Allocate& step) const {
    const Layout& layout = plan_.buffers.at(step.buffer).layout;
    return !is_host_tensor_[step.buffer] && product(layout.sizes) == 1 && layout.offset == 0;
  }

  // A host call may change the stream, and memory belongs to the one that it was allocated on.
  [[nodiscard]] bool is_pool_worthwhile() const {
    std::ptrdiff_t suited = 0;
    for (const Step& step : plan_.steps) {
      if (std::holds_alternative<HostCall>(step)) return false;
      if (const auto* allocate = std::get_if<Allocate>(&step); allocate != nullptr && suits_pool(*allocate)) ++suited;
    }
    return suited >= kFewestPooled;
  }

  ReadyStep prepare(const Allocate& step) {
    const auto own = allocation(step);
    if (!has_pool_ || !suits_pool(step)) return std::visit([](const auto& kind) -> ReadyStep { return kind; }, own);
    const Device device = plan_.buffers[step.buffer].device;
    std::int64_t& taken = program_.pool_bytes[device == Device::Cuda ? 1 : 0];
    return TakeFromPool{step.buffer, device, std::exchange(taken, taken + kPooledBytes)};
  }

  std::variant<AllocateTensor, AllocateBytes> allocation(const Allocate& step) {
    const Buffer& buffer = fill(step.buffer);
    FLYBACK_ASSERT(buffer.dtype != DType::Other && buffer.device != Device::Other, "cannot allocate b", step.buffer);
    if (buffer.device == Device::Cuda) require_gpu();
    if (!is_host_tensor_[step.buffer]) {
      return AllocateBytes{step.buffer, buffer.device, slot(product(buffer.layout.sizes)),
                           slot(span_of(buffer.layout) * bytes_of(buffer.dtype))};
    }
    allocated_as_[step.buffer] = &buffer.layout;
    return AllocateTensor{step.buffer, buffer.dtype, buffer.device, program_.sizes.add(buffer.layout)};
  }

  ReadyStep prepare(const Reuse& step) {
    empty(step.from);
    if (const auto input = std::ranges::find(plan_.inputs, step.from, &Binding::buffer); input != plan_.inputs.end())
      program_.reused_inputs.push_back(input - plan_.inputs.begin());
    const Buffer& buffer = fill(step.buffer);
    const Layout* tensor = allocated_as_[step.from];
    const bool keeps_tensor = tensor != nullptr && *tensor == buffer.layout;
    allocated_as_[step.buffer] = keeps_tensor ? tensor : nullptr;
    return ReuseMemory{step.buffer, step.from, keeps_tensor};
  }

  ReadyStep prepare(const Release& step) {
    empty(step.buffer);
    return step;
  }

  ReadyStep prepare(const Launch& step) {
    const KernelCode& kernel = plan_.kernels[step.kernel];
    std::vector<PassedArgument> arguments;
    double elements = 0;
    for (std::size_t index = 0; index < kernel.parameters.size(); ++index) {
      const Parameter& parameter = kernel.parameters[index];
      const LaunchArgument& argument = step.arguments[index];
      if (parameter.passed_bytes() == 0) continue;
      if (parameter.takes_buffer()) {
        const Buffer& buffer = held(argument.buffer);
        const Device device = parameter.kind == Parameter::Kind::Scalar ? Device::Cpu : kernel.device;
        FLYBACK_ASSERT(buffer.device == device, kernel.name, " cannot reach b", argument.buffer);
        elements += typical_elements(buffer.layout);
      }
      arguments.push_back({parameter.kind, parameter.dtype, argument.buffer, slot(argument.value)});
    }
    program_.most_arguments = std::max(program_.most_arguments, arguments.size());
    if (kernel.device == Device::Cuda) {
      return GpuLaunch{gpu_for_step().load(kernel),
                       std::move(arguments),
                       {slot(step.work), slot(step.grid_y), slot(step.grid_z)},
                       prepare(step.maps)};
    }
    return CpuLaunch{load_cpu_kernel(kernel), kernel.name.c_str(),      std::move(arguments),           slot(step.work),
                     slot(step.grain),        slot(step.scratch_bytes), elements >= kLongKernelElements};
  }

  std::vector<MapSlots> prepare(const std::vector<TensorMap>& maps) {
    std::vector<MapSlots> ready;
    for (const TensorMap& map : maps) {
      Layout layout{map.sizes, map.byte_strides, 0};
      layout.strides.emplace_back(0);
      ready.push_back({&map, program_.sizes.add(layout)});
    }
    program_.most_maps = std::max(program_.most_maps, ready.size());
    return ready;
  }

  ReadyStep prepare(const MatMul& step) {
    const std::size_t rank = step.out.layout.sizes.size();
    FLYBACK_ASSERT((rank == 2 || (rank == 3 && !step.bias)) && step.a.layout.sizes.size() == rank &&
                       step.b.layout.sizes.size() == rank,
                   "a matrix product has operands of the wrong rank");
    MatMulSlots tensors{slots(step.out), slots(step.a), slots(step.b), std::nullopt};
    if (step.bias) tensors.bias = slots(*step.bias);
    const Buffer& out = held(step.out.buffer);
    if (out.device == Device::Cuda) {
      gpu_for_step();
      return std::make_unique<const GpuMatMul>(GpuMatMul{tensors, out.dtype, step.allow_tf32, program_.gpu_matmuls++});
    }
    const Expr products = product(step.out.layout.sizes) * step.a.layout.sizes.back();
    const bool is_long = !products.is_constant() || static_cast<double>(products.constant()) >= kLongMatMulProducts;
    return std::make_unique<const CpuMatMul>(CpuMatMul{tensors, is_long});
  }

  ReadyStep prepare_convolution(const HostCall& step) {
    const ContextScope context(gpu_for_step());
    if (!program_.convolutions) program_.convolutions = std::make_unique<GpuConvolutions>(program_.gpu);
    const int out = step.results[0].buffer;
    return std::make_unique<const GpuConvolution>(GpuConvolution{
        allocation({out}), slots({out, plan_.buffers[out].layout}), slots(std::get<TensorRef>(step.operands[0])),
        slots(std::get<TensorRef>(step.operands[1])), &std::get<Convolution>(step.routine)});
  }

  ReadyStep prepare(const HostCall& step) {
    if (is_gpu_convolution(plan_, step)) return prepare_convolution(step);
    std::vector<ReadyOperand> operands;
    for (const Operand& operand : step.operands) operands.push_back(ready(operand));
    program_.most_operands = std::max(program_.most_operands, operands.size());
    program_.most_results = std::max(program_.most_results, step.results.size());
    return std::make_unique<const ReadyCall>(
        ReadyCall{&step, std::move(operands), intake(&step), !step.is_library && !is_collective(step.op)});
  }

  void prepare_outputs() {
    std::vector<std::vector<std::size_t>> outputs_in(plan_.buffers.size());
    for (std::size_t index = 0; index < plan_.outputs.size(); ++index) {
      const Operand& operand = plan_.outputs[index];
      ReadyOutput output{ready(operand), std::nullopt, std::nullopt};
      if (const auto* tensor = std::get_if<TensorRef>(&operand)) {
        std::vector<std::size_t>& earlier = outputs_in[tensor->buffer];
        const auto same = std::ranges::find_if(earlier, [&](std::size_t at) { return plan_.outputs[at] == operand; });
        if (same != earlier.end()) output.same_as = *same;
        earlier.push_back(index);
      }
      program_.outputs.push_back(output);
    }
    for (const Binding& input : plan_.inputs) {
      if (input.buffer >= 0) outputs_in[input.buffer].clear();  // PyTorch makes the views of an input anew
    }
    for (std::size_t buffer = 0; buffer < outputs_in.size(); ++buffer) {
      if (outputs_in[buffer].size() < 2) continue;
      const TensorSlots whole = slots({static_cast<int>(buffer), plan_.buffers[buffer].layout});
      for (const std::size_t index : outputs_in[buffer]) {
        ReadyOutput& output = program_.outputs[index];
        if (!output.same_as && !std::get<TensorSlots>(output.operand).is_whole) output.shared_base = whole;
      }
    }
  }

  Intake intake(const HostCall* call) {
    for (const Binding& binding : call != nullptr ? call->results : plan_.inputs) {
      if (binding.kind == Binding::Kind::Tensor || binding.kind == Binding::Kind::Object) fill(binding.buffer);
    }
    return {plan_, call, demands_, program_.sizes};
  }

  ReadyOperand ready(const Operand& operand) {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) return slots(*tensor);
    if (const auto* size = std::get_if<Expr>(&operand)) return slot(*size);
    if (const auto* object = std::get_if<ObjectRef>(&operand)) {
      held(object->buffer);
      return *object;
    }
    return std::monostate();
  }

  TensorSlots slots(const TensorRef& tensor) {
    return {tensor.buffer, program_.sizes.add(tensor.layout), tensor.layout == held(tensor.buffer).layout};
  }

  SizeSlot slot(const Expr& size) { return program_.sizes.add(size); }

  const Buffer& held(int buffer) {
    FLYBACK_ASSERT(is_held_.at(buffer), "the plan uses b", buffer, " while it is empty");
    return plan_.buffers[buffer];
  }

  const Buffer& fill(int buffer) {
    FLYBACK_ASSERT(!is_held_.at(buffer), "the plan fills b", buffer, " twice");
    is_held_[buffer] = true;
    return plan_.buffers[buffer];
  }

  void empty(int buffer) {
    held(buffer);
    is_held_[buffer] = false;
  }

  void require_gpu() const {
    if (cuda_device_ < 0) throw InputError("this plan was compiled for a GPU, and was given none to run on");
  }

  Gpu& gpu_for_step() {
    ++gpu_steps_;
    return open_gpu();
  }

  Gpu& open_gpu() {
    require_gpu();
    if (!program_.gpu) program_.gpu = Gpu::open(cuda_device_);
    return *program_.gpu;
  }

  PreparedPlan& program_;
  const Plan& plan_;
  int cuda_device_;
  std::vector<BufferDemands> demands_;
  std::vector<bool> is_host_tensor_;
  std::vector<bool> is_held_;
  std::vector<const Layout*> allocated_as_;  // of the tensor in each buffer, while that is the one that was allocated
  std::size_t gpu_steps_ = 0;
  bool has_pool_ = false;
};

}  // namespace

bool is_gpu_convolution(const Plan& plan, const HostCall& call) {
  if (!std::holds_alternative<Convolution>(call.routine) || call.operands.size() < 2 || call.results.size() != 1) {
    return false;
  }
  const auto is_on_gpu = [&](int buffer) { return plan.buffers.at(buffer).device == Device::Cuda; };
  for (std::size_t index = 0; index < call.operands.size(); ++index) {
    const auto* tensor = std::get_if<TensorRef>(&call.operands[index]);
    if (index < 2 ? tensor == nullptr || !is_on_gpu(tensor->buffer) : tensor != nullptr) return false;
  }
  return call.results[0].kind == Binding::Kind::Tensor && is_on_gpu(call.results[0].buffer);
}

PreparedPlan::PreparedPlan(std::shared_ptr<const Plan> source, int cuda_device)
    : plan(std::move(source)), sizes(plan->symbol_count) {
  Preparer(*this, cuda_device).prepare_all();
}

}  // namespace flyback
