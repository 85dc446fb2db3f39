#include "bindings/compiled_graph.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "autotune.h"
#include "bindings/plan_description.h"
#include "bindings/runner.h"
#include "bindings/torch_host.h"
#include "bindings/torch_random.h"
#include "bindings/triton_toolchain.h"
#include "compile.h"
#include "ops/random.h"
#include "runtime/cuda/devices.h"
#include "runtime/replay/stretches.h"
#include "runtime/timing.h"
#include "support/interrupt.h"
#include "triton/user_kernel.h"
#include "tuning/launch_times.h"

namespace flyback {
namespace {

using namespace nb::literals;

std::atomic<std::int64_t> kernels_built{0};
std::atomic<std::int64_t> cache_hits{0};

// Times kernels on PyTorch's threads or its current stream. It is called without the GIL.
Stopwatch stopwatch_for(int cuda_device) {
  return {[=](Device device) { return device_name(device, cuda_device); },
          [=](const Trial& trial) {
            const nb::gil_scoped_acquire acquired;
            TorchHost host(TorchHost::ForKernel{cuda_device});
            host.expect_long_work();
            return time_rivals(trial, host, cuda_device);
          }};
}

// Python raises KeyboardInterrupt in its main thread alone, which waits while a GPU's backward runs in another. A
// program with a handler of its own may mean to go on.
bool ends_at_ctrl_c(bool is_backward) {
  const nb::module_ signal = nb::module_::import_("signal");
  const nb::module_ threading = nb::module_::import_("threading");
  return signal.attr("getsignal")(signal.attr("SIGINT")).is(signal.attr("default_int_handler")) &&
         (is_backward || threading.attr("get_ident")().equal(threading.attr("main_thread")().attr("ident")));
}

template <class Work>
auto interruptibly_without_gil(bool is_backward, const Work& work) {
  std::optional<InterruptWatch> watch;
  if (ends_at_ctrl_c(is_backward)) watch.emplace();
  try {
    const nb::gil_scoped_release released;
    return work();
  } catch (const Interrupted&) {
    if (PyErr_CheckSignals() == 0) PyErr_SetNone(PyExc_KeyboardInterrupt);
    throw nb::python_error();
  }
}

std::shared_ptr<const Compiled> compile_without_gil(const AtenGraph& graph, const Facts& facts,
                                                    const CompileOptions& options,
                                                    const std::optional<Stopwatch>& stopwatch) {
  auto compiled = std::make_shared<const Compiled>(interruptibly_without_gil(graph.is_backward, [&] {
    return stopwatch ? compile_tuned(graph, facts, options, *stopwatch) : compile(graph, facts, options);
  }));
  kernels_built += compiled->kernels_built;
  cache_hits += compiled->cache_hits;
  return compiled;
}

std::shared_ptr<const Plan> plan_of(const std::shared_ptr<const Compiled>& compiled) {
  return {compiled, &compiled->plan};
}

bool needs_tuning(const AtenNode& node) { return node.user_kernel && node.user_kernel->needs_tuning; }

void check_triton_has_gpu(const AtenGraph& graph, int cuda_device, const std::optional<std::string>& cpu_target) {
  if (cpu_target) {
    throw InputError(concat("the option codegen='triton' is for GPUs, and the target is '", *cpu_target,
                            "': name one such as 'sm_90', or leave the option out"));
  }
  const auto is_on_cpu = [](const AtenValue& value) { return value.device == Device::Cpu; };
  if (cuda_device < 0 && std::ranges::any_of(graph.values, is_on_cpu)) {
    throw InputError(
        "the option codegen='triton' is for GPUs, and this graph's tensors are on the CPU: move them to a GPU, give "
        "explain a target such as 'sm_90', or leave the option out");
  }
}

class CompiledGraph {
 public:
  // Takes the contents of `source`. With no `target` the code is for this machine.
  CompiledGraph(AtenGraph& source, int cuda_device, const nb::list& constants, nb::object callee_of,
                const std::optional<std::string>& target, bool refuse_fallbacks, bool autotune, ReplayMode replay,
                nb::handle triton, Templates templates)
      : replay_(replay), cuda_device_(cuda_device), versioned_inputs_(source.versioned_inputs) {
    CompileOptions options;
    options.refuse_fallbacks = refuse_fallbacks;
    options.templates = templates;
    options.target = parse_target(target.value_or("cpu"));
    const bool names_gpu = options.target.compute_capability != 0;
    options.triton = triton_toolchain_of(triton);
    if (options.triton && !names_gpu) check_triton_has_gpu(source, cuda_device, target);
    options.retarget_to_gpu = names_gpu && cuda_device < 0;
    if (!names_gpu && cuda_device >= 0) {
      const CpuIsa isa = options.target.isa;
      options.target = cuda_target(cuda_device);
      options.target.isa = isa;
    }

    const bool can_run = !names_gpu && options.target.isa <= host_isa();
    if (can_run && has_random_ops_on_gpu(source)) source.random_obstacle = random_obstacle(cuda_device);
    Recipe recipe{nullptr, options, can_run, cuda_device, constants, std::move(callee_of)};
    if (can_run && autotune) recipe.stopwatch = stopwatch_for(cuda_device);
    if (can_run && std::ranges::any_of(source.nodes, needs_tuning)) {
      once_tuned_ = recipe;
      once_tuned_->graph = std::make_shared<const AtenGraph>(source);
      source.tunes_user_kernels = true;
    }
    recipe.graph = std::make_shared<const AtenGraph>(std::move(source));
    follow(recipe);
  }
  CompiledGraph(const CompiledGraph&) = delete;
  CompiledGraph& operator=(const CompiledGraph&) = delete;

  nb::list call(nb::list inputs) {
    if (!runner_) throw InputError("this graph was compiled for another machine, so it can be read but not run");
    ++runs_;
    if (!once_tuned_) return runner_->call(std::move(inputs));
    nb::list outputs = runner_->call(std::move(inputs));
    if (const std::optional<Recipe> recipe = std::exchange(once_tuned_, std::nullopt)) follow(*recipe);
    return outputs;
  }

  // In place of AOTAutograd's wrappers, and so only for inputs that Dynamo's guards have passed.
  nb::list call_unboxed(const nb::args& inputs) {
    if (!versioned_inputs_.empty()) {
      TorchHost host(TorchHost::ForKernel{});
      for (const std::size_t input : versioned_inputs_) host.bump_version(borrowed(nb::handle(inputs[input]).ptr()));
    }
    return call(nb::list(inputs));
  }

  [[nodiscard]] bool runnable() const { return runner_ != nullptr; }
  [[nodiscard]] std::int64_t runs() const { return runs_; }
  [[nodiscard]] const std::vector<std::pair<std::string, double>>& pass_timings() const { return first_->timings; }

  [[nodiscard]] nb::object plan() const { return describe_plan(*first_, target_); }

  [[nodiscard]] nb::list kernels() const {
    nb::list rows;
    for (std::size_t i = 0; i < first_->plan.kernels.size(); ++i) {
      const KernelCode& code = first_->plan.kernels[i];
      rows.append(nb::make_tuple(code.name, first_->sources[i], nb::bytes(code.binary.data(), code.binary.size())));
    }
    return rows;
  }

  [[nodiscard]] nb::list launches() const {
    nb::list rows;
    for (const KernelReport& launch : first_->launches) {
      rows.append(nb::make_tuple(launch.kernel, launch.nodes, launch.schedule, launch.refusals, launch.bytes,
                                 launch.multiplies));
    }
    return rows;
  }

  [[nodiscard]] std::vector<std::optional<double>> launch_times() const {
    if (!runner_) return std::vector<std::optional<double>>(first_->launches.size());
    return interruptibly_without_gil(false, [&] { return time_launches(*first_, stopwatch_for(cuda_device_)); });
  }

  [[nodiscard]] nb::list library_calls() const {
    nb::list rows;
    for (const LibraryCallReport& call : first_->library_calls)
      rows.append(nb::make_tuple(call.node, call.library, call.reason));
    return rows;
  }

  [[nodiscard]] nb::list fallbacks() const {
    nb::list rows;
    for (const Fallback& fallback : first_->fallbacks) rows.append(nb::make_tuple(fallback.node, fallback.reason));
    return rows;
  }

  [[nodiscard]] std::vector<std::string> replays() const {
    std::vector<std::string> lines = describe_stretches(first_->plan);
    if (lines.empty()) return lines;
    if (replay_ == ReplayMode::Off) return {"none: the mode turns it off"};
    if (!environment_allows_replay()) return {"none: FLYBACK_REPLAY is 0"};
    for (const Runner* runner : {runner_.get(), tuning_runner_.get()}) {
      if (runner != nullptr && !runner->replay_failure().empty()) return {"none: " + runner->replay_failure()};
    }
    return lines;
  }

 private:
  struct Recipe {
    std::shared_ptr<const AtenGraph> graph;
    CompileOptions options;
    bool can_run = false;
    int cuda_device = -1;
    nb::list constants;
    nb::object callee_of;
    std::optional<Stopwatch> stopwatch = {};
  };

  void follow(const Recipe& recipe) {
    Facts facts = traced_facts(*recipe.graph);
    first_ = compile_without_gil(*recipe.graph, facts, recipe.options, recipe.stopwatch);
    target_ = recipe.options.target;
    if (!recipe.can_run) return;
    auto runner = std::make_unique<Runner>(
        recipe.cuda_device, recipe.constants, recipe.callee_of,
        [graph = recipe.graph, options = recipe.options, stopwatch = recipe.stopwatch](const Facts& wider) {
          return plan_of(compile_without_gil(*graph, wider, options, stopwatch));
        },
        std::move(facts), plan_of(first_), replay_);
    tuning_runner_ = std::exchange(runner_, std::move(runner));
  }

  ReplayMode replay_;
  int cuda_device_;
  std::vector<std::size_t> versioned_inputs_;
  Target target_;
  std::shared_ptr<const Compiled> first_;  // for the inputs that the graph was traced with
  std::unique_ptr<Runner> runner_;
  std::optional<Recipe> once_tuned_;       // until the first call has tuned the users' kernels
  std::unique_ptr<Runner> tuning_runner_;  // kept, since another thread may still be in it
  std::int64_t runs_ = 0;                  // under the GIL
};

}  // namespace

BuildCounts build_counts() { return {kernels_built, cache_hits}; }

void bind_compiled_graph(nb::module_& module) {
  nb::enum_<Templates>(module, "Templates")
      .value("WHERE_QUICKER", Templates::WhereQuicker)
      .value("ALWAYS", Templates::Always)
      .value("NEVER", Templates::Never);
  nb::class_<CompiledGraph>(module, "CompiledGraph", nb::dynamic_attr(), nb::is_weak_referenceable())
      .def(nb::init<AtenGraph&, int, const nb::list&, nb::object, const std::optional<std::string>&, bool, bool,
                    ReplayMode, nb::handle, Templates>(),
           "graph"_a, "cuda_device"_a, "constants"_a, "callee_of"_a, "target"_a.none(), "refuse_fallbacks"_a,
           "autotune"_a = false, "replay"_a = ReplayMode::On, "triton"_a.none() = nb::none(),
           "templates"_a = Templates::WhereQuicker)
      .def("__call__", &CompiledGraph::call)
      .def("call_unboxed", &CompiledGraph::call_unboxed)
      .def_prop_ro("runnable", &CompiledGraph::runnable)
      .def_prop_ro("runs", &CompiledGraph::runs)
      .def("pass_timings", &CompiledGraph::pass_timings)
      .def("plan", &CompiledGraph::plan)
      .def("kernels", &CompiledGraph::kernels)
      .def("launches", &CompiledGraph::launches)
      .def("launch_times", &CompiledGraph::launch_times)
      .def("library_calls", &CompiledGraph::library_calls)
      .def("replays", &CompiledGraph::replays)
      .def("fallbacks", &CompiledGraph::fallbacks);
}

}  // namespace flyback
