#include "bindings/runner.h"

#include <array>
#include <memory_resource>
#include <mutex>
#include <utility>
#include <vector>

#include "bindings/torch_host.h"
#include "runtime/executor.h"
#include "runtime/prepared_plan.h"
#include "support/error.h"

namespace flyback {
namespace {

// Values that are released with their host at the end of a scope.
class OwnedValues {
 public:
  OwnedValues(TorchHost& host, std::size_t count, std::pmr::memory_resource& memory)
      : host_(host), values_(count, &memory) {}
  OwnedValues(const OwnedValues&) = delete;
  OwnedValues& operator=(const OwnedValues&) = delete;
  ~OwnedValues() {
    for (HostValue value : values_) {
      if (value != nullptr) host_.release(value);
    }
  }

  std::span<HostValue> get() { return values_; }

 private:
  TorchHost& host_;
  std::pmr::vector<HostValue> values_;
};

nb::list to_list(TorchHost& host, std::span<const HostValue> values) {
  host.lock();
  auto list = nb::steal<nb::list>(PyList_New(std::ssize(values)));
  if (!list.is_valid()) throw nb::python_error();
  for (Py_ssize_t index = 0; index < std::ssize(values); ++index) {
    PyList_SetItem(list.ptr(), index, host.to_python(values[index]).release().ptr());
  }
  return list;
}

}  // namespace

// The GIL guards the members. Executors and callees are only ever added, and never move.
class Runner::State {
 public:
  State(int cuda_device, const nb::list& constants, nb::object callee_of, Specialise specialise, Facts facts,
        ReplayMode replay)
      : cuda_device_(cuda_device),
        replay_(replay),
        callee_of_(std::move(callee_of)),
        specialise_(std::move(specialise)),
        facts_(std::move(facts)) {
    for (const nb::handle constant : constants) constants_.push_back(nb::borrow(constant));
  }

  void add(std::shared_ptr<const Plan> plan) {
    FLYBACK_ASSERT(plan != nullptr, "a runner was given no plan");
    for (const Step& step : plan->steps) {
      const auto* call = std::get_if<HostCall>(&step);
      if (call != nullptr && !is_gpu_convolution(*plan, *call)) prepare(*call);
    }
    executors_.push_back(std::make_unique<const Executor>(std::move(plan), cuda_device_, replay_));
  }

  [[nodiscard]] std::string replay_failure() const {
    for (const auto& executor : executors_) {
      if (std::string failure = executor->replay_failure(); !failure.empty()) return failure;
    }
    return {};
  }

  nb::list call(nb::list& arguments) {
    TorchHost host(cuda_device_, callees_);
    std::array<std::byte, 4096> stack;
    std::pmr::monotonic_buffer_resource memory(stack.data(), stack.size());
    OwnedValues inputs(host, arguments.size() + constants_.size(), memory);
    OwnedValues outputs(host, executors_.front()->plan().outputs.size(), memory);

    auto input = inputs.get().begin();
    for (const nb::handle argument : arguments) *input++ = to_host_value(nb::borrow(argument));
    for (const nb::object& constant : constants_) *input++ = to_host_value(constant);
    arguments.clear();

    for (std::size_t index = 0;; ++index) {
      const bool is_last = index + 1 == executors_.size();
      Facts observed;
      if (executors_[index]->run(host, inputs.get(), outputs.get(), is_last ? &observed : nullptr)) {
        return to_list(host, outputs.get());
      }
      if (is_last) generalise(index + 1, observed);
    }
  }

 private:
  void prepare(const HostCall& call) {
    if (std::holds_alternative<ReserveRandom>(call.routine)) return;
    FLYBACK_ASSERT(call.callee >= 0, call.op, " has no callee");
    if (std::cmp_less_equal(callees_.size(), call.callee)) callees_.resize(call.callee + 1);
    if (!callees_[call.callee]) callees_[call.callee] = std::make_unique<const HostCallable>(callee_of_(call.callee));
    FLYBACK_ASSERT(callees_[call.callee]->operand_count() <= call.operands.size(), call.op, " has too few operands");
  }

  // Adds a plan that serves `observed`, unless another thread has added one since the first `tried` failed.
  void generalise(std::size_t tried, const Facts& observed) {
    std::unique_lock lock(generalising_, std::defer_lock);
    {
      const nb::gil_scoped_release unlocked;  // the thread that has the mutex needs the GIL to finish
      lock.lock();
    }
    if (executors_.size() > tried) return;
    Facts facts = common(facts_, observed);
    FLYBACK_ASSERT(facts != facts_, "a guard failed on inputs that its plan was compiled for");
    add(specialise_(facts));
    facts_ = std::move(facts);
  }

  int cuda_device_;
  ReplayMode replay_;
  std::vector<nb::object> constants_;
  nb::object callee_of_;
  Specialise specialise_;
  Facts facts_;  // of the last plan
  Callees callees_;
  std::vector<std::unique_ptr<const Executor>> executors_;
  std::mutex generalising_;
};

Runner::Runner(int cuda_device, const nb::list& constants, nb::object callee_of, Specialise specialise, Facts facts,
               std::shared_ptr<const Plan> first, ReplayMode replay)
    : state_(std::make_unique<State>(cuda_device, constants, std::move(callee_of), std::move(specialise),
                                     std::move(facts), replay)) {
  state_->add(std::move(first));
}

Runner::Runner(Runner&&) noexcept = default;

Runner::~Runner() = default;

nb::list Runner::call(nb::list inputs) { return state_->call(inputs); }

std::string Runner::replay_failure() const { return state_->replay_failure(); }

void bind_runner(nb::module_& module) {
  nb::enum_<ReplayMode>(module, "ReplayMode")
      .value("OFF", ReplayMode::Off)
      .value("ON", ReplayMode::On)
      .value("TRIAL", ReplayMode::Trial);
  nb::class_<Slot>(module, "Slot", "Stands for one of a host call's operands among its arguments.")
      .def(nb::init<std::size_t>(), nb::arg("index"))
      .def_ro("index", &Slot::index)
      .def("__repr__", [](const Slot& slot) { return nb::str("Slot({})").format(slot.index); });
}

}  // namespace flyback
