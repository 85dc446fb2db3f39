#include "codegen/assemble.h"

#include <algorithm>
#include <cctype>
#include <functional>
#include <numeric>
#include <span>
#include <unordered_map>
#include <utility>

#include "codegen/combo_launches.h"
#include "codegen/cuda/emit_attention.h"
#include "codegen/cuda/emit_hopper_attention.h"
#include "codegen/cuda/emit_matmul.h"
#include "codegen/emit.h"
#include "codegen/triton/emit.h"
#include "codegen/user_launch.h"
#include "schedule/specialise.h"
#include "schedule/traffic.h"
#include "schedule/triton_schedule.h"
#include "support/log.h"

namespace flyback {
namespace {

// "fused_add_relu" for aten.add.Tensor and aten.relu.default. Only ops that flyback lowers reach a kernel, and only
// their letters and digits reach its name.
std::string kernel_name(const AtenGraph& aten, const std::vector<int>& origins, std::string name = "fused") {
  constexpr std::size_t kLongestName = 64;
  std::vector<std::string> seen;
  for (const int origin : origins) {
    // All that a user's kernel adds to a generated one is the copy of a tensor that it writes.
    const std::string op = aten.nodes[origin].user_kernel ? "aten.clone" : aten.nodes[origin].op;
    const std::size_t start = op.find('.') + 1;
    std::string word;
    for (const char letter : op.substr(start, op.find('.', start) - start)) {
      if (std::isalnum(static_cast<unsigned char>(letter)) != 0 || (letter == '_' && !word.empty())) word += letter;
    }
    while (word.ends_with('_')) word.pop_back();
    if (word.empty() || std::ranges::count(seen, word) > 0 || name.size() + word.size() >= kLongestName) continue;
    name += "_" + word;
    seen.push_back(std::move(word));
  }
  return seen.empty() ? name + "_copy" : name;  // an op that only changes a layout leaves no origin
}

void report_bad_indices(Specialised& specialised) {
  const Kernel& kernel = specialised.kernel;
  if (kernel.device != Device::Cuda || std::ranges::count(kernel.body, InstrKind::CheckIndex, &Instr::kind) == 0)
    return;
  specialised.parameters.push_back({Parameter::Kind::Faults, DType::Int32, false, {}});
  specialised.arguments.emplace_back();
}

std::size_t tasks_in_launch(const Program& program, std::size_t first) {
  std::size_t end = first + 1;
  while (end < program.tasks.size() && program.tasks[end].shares_launch) ++end;
  return end - first;
}

// Of a launch that runs some of the tasks.
KernelReport report_on(std::span<const Task> tasks, const std::vector<int>& some) {
  KernelReport report;
  for (const int part : some) {
    report.bytes += tasks[part].traffic.bytes;
    report.multiplies += tasks[part].traffic.multiplies;
    report.nodes.insert(report.nodes.end(), tasks[part].origins.begin(), tasks[part].origins.end());
    for (const std::string& refusal : tasks[part].refusals) {
      if (std::ranges::count(report.refusals, refusal) == 0) report.refusals.push_back(refusal);
    }
  }
  sort_distinct(report.nodes);
  return report;
}

class Assembler {
 public:
  Assembler(const Program& program, const AtenGraph& aten, const Facts& facts, const CompileOptions& options,
            Compiled& compiled)
      : program_(program),
        aten_(aten),
        target_(options.target),
        candidates_(options.candidates),
        timed_products_(options.timed_products),
        triton_(options.triton.get()),
        specialise_(program, facts),
        split_combo_(options.target),
        compiled_(compiled) {}

  void add_launch(Task& task) {
    const Specialised specialised = specialise(task);
    if (is_for_triton(specialised.kernel)) return add_triton_launch(specialised, task);
    const auto [known, is_new] = numbers_.emplace(identity_of(to_string(specialised.kernel), specialised.parameters),
                                                  static_cast<int>(emitted_.size()));
    if (is_new) add_kernel(specialised, kernel_name(aten_, task.origins));
    const int number = known->second;
    const Emitted& emitted = emitted_[number];
    Launch launch{number,
                  {},
                  specialised.in_plan(emitted.work),
                  specialised.in_plan(emitted.grain),
                  specialised.in_plan(emitted.scratch_bytes)};
    launch.arguments = specialised.arguments;
    for (const Expr& size : emitted.derived_sizes) launch.arguments.push_back({-1, specialised.in_plan(size)});
    compiled_.plan.steps.emplace_back(std::move(launch));
    KernelReport& report = compiled_.launches.emplace_back(report_on({&task, 1}, {0}));
    report.kernel = number;
    report.schedule = emitted.schedule + why_not_triton(specialised.kernel);
  }

  void add_combo(std::span<Task> tasks) {
    const auto rest =
        std::ranges::stable_partition(tasks, [&](const Task& task) { return is_for_triton(*task.kernel()); });
    const std::span<Task> in_triton(tasks.begin(), rest.begin());
    if (in_triton.size() == 1) add_launch(in_triton[0]);
    if (in_triton.size() > 1) add_triton_combo(in_triton);
    if (rest.size() == 1) add_launch(rest[0]);
    if (rest.size() > 1) add_native_combo({rest.begin(), rest.end()});
  }

  void add_native_combo(std::span<Task> tasks) {
    std::vector<Specialised> parts;
    for (Task& task : tasks) parts.push_back(specialise(task));
    for (const ComboLaunch& launch : split_combo_(parts)) {
      KernelReport report = report_on(tasks, launch.parts);
      const std::string name = kernel_name(aten_, report.nodes, "combo");
      EmittedCombo combo = parts[0].kernel.device == Device::Cuda ? emit_cuda_combo(launch.functions, name, target_)
                                                                  : emit_cpu_combo(launch.functions, name);
      report.schedule = concat(launch.parts.size(), " parts ", combo.dealing, ": ", launch.schedules);
      for (const int part : launch.parts) {
        const std::string reason = why_not_triton(parts[part].kernel);
        if (report.schedule.find(reason) == std::string::npos) report.schedule += reason;
      }
      const auto [known, is_new] =
          numbers_.emplace(identity_of(combo.source, combo.code.parameters), static_cast<int>(emitted_.size()));
      if (is_new) add_code(std::move(combo.code), std::move(combo.source), report.schedule);
      report.kernel = combo.launch.kernel = known->second;
      compiled_.plan.steps.emplace_back(std::move(combo.launch));
      compiled_.launches.push_back(std::move(report));
    }
  }

  // False if the call is not one of those that stand for a kernel of attention.
  bool add_attention(const HostCall& call, Task& task) {
    EmittedTemplate emitted;
    if (const std::optional<FlexAttention> flex = as_flex_attention(call, aten_)) {
      emitted = emit_hopper_attention(*flex, program_, specialise_, target_, aten_.standalone);
    } else if (const std::optional<FusedAttention> fused = as_fused_attention(call, aten_); !fused) {
      return false;
    } else if (fused->is_for_hopper) {
      emitted = emit_hopper_attention(*fused, program_, target_);
    } else {
      emitted = emit_attention(*fused, program_.buffers, [&](int b) { return specialise_.is_aligned(b); }, target_);
    }
    if (triton_ != nullptr) emitted.schedule += "; in CUDA, since the attention template has no Triton form";
    for (const Binding& result : call.results) {
      if (result.buffer >= 0) compiled_.plan.steps.emplace_back(Allocate{result.buffer});
    }
    add_template([&](int) { return emitted; }, report_on({&task, 1}, {0}));
    return true;
  }

  void add_products(std::span<Task> tasks) {
    if (triton_ != nullptr) return add_triton_launch(specialise(tasks[0]), tasks[0]);
    ProductParts parts{tasks, {}};
    for (Task& task : tasks) verify(parts.epilogues.emplace_back(specialise(task)).kernel);
    std::vector<int> all(tasks.size());
    std::iota(all.begin(), all.end(), 0);
    KernelReport report = report_on(tasks, all);
    if (timed_products_.contains(tasks[0].products[0].origin)) report.schedule = "; timed against cuBLASLt";
    const std::string name = kernel_name(aten_, report.nodes);
    for (const Interval rows : ranges_of_rows(tasks[0])) {
      add_template(
          [&](int candidate) { return emit_matmul(parts, rows, name, program_, specialise_, target_, candidate); },
          report);
    }
  }

  void add_host_call(HostCall call, const Task& task) {
    const bool is_cudnn = std::holds_alternative<Convolution>(call.routine) && !aten_.standalone;
    if (is_collective(call.op)) compiled_.library_calls.push_back({task.origins[0], "torch.distributed"});
    if (call.is_library) compiled_.library_calls.push_back({task.origins[0], is_cudnn ? "cuDNN" : "PyTorch"});
    compiled_.plan.steps.emplace_back(std::move(call));
  }

  void add_user_launch(const HostCall& call, Task& task) {
    const UserKernel& kernel = *aten_.nodes[call.callee].user_kernel;
    Plan& plan = compiled_.plan;
    auto [linked, description] = link_user_kernel(kernel, call, specialise_, target_, plan.buffers);
    // These two change a launch and leave the cubin as it is.
    const std::string needs = concat(int{linked.code.needs.is_cooperative}, int{linked.code.needs.starts_early});
    const auto [known, is_new] = numbers_.emplace(identity_of(linked.code.binary + needs, linked.code.parameters),
                                                  static_cast<int>(emitted_.size()));
    const int number = known->second;
    if (is_new) add_code(std::move(linked.code), kernel.source, description);
    linked.launch.kernel = number;
    for (const int buffer : linked.scratch_buffers) plan.steps.emplace_back(Allocate{buffer});
    plan.steps.emplace_back(std::move(linked.launch));
    for (const int buffer : linked.scratch_buffers) plan.steps.emplace_back(Release{buffer});
    compiled_.launches.push_back({number, task.origins, std::move(description), {}, task.traffic.bytes, 0, true});
  }

  std::vector<UnlinkedLaunch> unlinked;

 private:
  [[nodiscard]] bool is_for_triton(const Kernel& kernel) const {
    return triton_ != nullptr && kernel.device == Device::Cuda && triton_obstacle(kernel) == nullptr;
  }

  [[nodiscard]] std::string why_not_triton(const Kernel& kernel) const {
    return triton_ != nullptr && kernel.device == Device::Cuda ? concat("; in CUDA, since ", triton_obstacle(kernel))
                                                               : "";
  }

  [[nodiscard]] int candidate_for(std::size_t kernel) const {
    return kernel < candidates_.size() ? candidates_[kernel] : 0;
  }

  // A kernel keeps its number whichever candidate it takes.
  void add_template(const std::function<EmittedTemplate(int candidate)>& emit, KernelReport report) {
    EmittedTemplate emitted = emit(0);
    const auto [known, is_new] = numbers_.emplace(
        identity_of(without_name(emitted.source, emitted.code.name) + emitted.candidates, emitted.code.parameters),
        static_cast<int>(emitted_.size()));
    if (const int candidate = candidate_for(known->second); candidate != 0) emitted = emit(candidate);
    if (is_new) add_code(std::move(emitted.code), std::move(emitted.source), emitted.schedule);
    report.kernel = emitted.launch.kernel = known->second;
    report.schedule.insert(0, emitted.schedule);
    compiled_.plan.steps.emplace_back(std::move(emitted.launch));
    compiled_.launches.push_back(std::move(report));
  }

  void add_triton_launch(const Specialised& specialised, Task& task) {
    const std::string identity = identity_of(concat(task.products.size(), specialised.kernel), specialised.parameters);
    const auto [known, is_new] = numbers_.emplace(identity, static_cast<int>(emitted_.size()));
    if (is_new) verify(specialised.kernel);
    const std::string name = kernel_name(aten_, task.origins);
    const int candidate = candidate_for(known->second);
    EmittedTriton emitted = !task.products.empty()
                                ? emit_triton_product(specialised, name, target_, triton_->descriptors, candidate)
                                : emit_triton(specialised, name, target_, candidate);
    KernelReport report = report_on({&task, 1}, {0});
    report.kernel = known->second;
    add_unlinked(std::move(emitted), std::move(report));
  }

  void add_triton_combo(std::span<Task> tasks) {
    std::vector<Specialised> parts;
    for (Task& task : tasks) parts.push_back(specialise(task));
    const ComboNamer name_of = [&](const std::string& stem, const std::vector<int>& some) {
      return kernel_name(aten_, report_on(tasks, some).nodes, stem);
    };
    for (auto& [members, emitted] : emit_triton_combos(parts, name_of, target_)) {
      Specialisation parameters;
      for (const TritonArgument& argument : emitted.call.arguments) parameters.push_back(argument.parameter);
      KernelReport report = report_on(tasks, members);
      report.kernel = numbers_.emplace(identity_of(emitted.source.text, parameters), static_cast<int>(emitted_.size()))
                          .first->second;
      add_unlinked(std::move(emitted), std::move(report));
    }
  }

  void add_unlinked(EmittedTriton emitted, KernelReport report) {
    Plan& plan = compiled_.plan;
    if (report.kernel == std::ssize(emitted_)) {
      add_code({emitted.source.name, Device::Cuda, {}, 0, {}}, emitted.source.text, emitted.schedule);
      compiled_.triton_forms[report.kernel].source = std::move(emitted.source);
    }
    unlinked.push_back({static_cast<int>(plan.steps.size()), std::move(emitted.call)});
    plan.steps.emplace_back(Launch{report.kernel, {}, {}, 1, {}});
    report.schedule = std::move(emitted.schedule);
    compiled_.launches.push_back(std::move(report));
  }

  [[nodiscard]] Specialised specialise(Task& task) const {
    Kernel& kernel = *task.kernel();
    const auto with_products = [&] {
      return triton_ != nullptr ? as_sum_of_products(task, program_.buffers[task.products[0].out.buffer].dtype)
                                : kernel;
    };
    Specialised specialised =
        task.products.empty() ? specialise_(std::move(kernel)) : specialise_.keeping_axes(with_products());
    if (aten_.standalone) report_bad_indices(specialised);
    return specialised;
  }

  void add_kernel(const Specialised& specialised, const std::string& name) {
    const Kernel& kernel = specialised.kernel;
    verify(kernel);
    const auto emit = kernel.device == Device::Cuda ? emit_cuda : emit_cpu;
    const int candidate = candidate_for(emitted_.size());
    Emitted emitted = emit(kernel, specialised.parameters, name, target_, candidate);
    Specialisation parameters = specialised.parameters;
    parameters.insert(parameters.end(), emitted.derived_sizes.size(), {Parameter::Kind::Size, DType::Int64, false, {}});
    add_code({name, kernel.device, std::move(parameters), emitted.block_threads, {}, {}, emitted.needs},
             std::exchange(emitted.source, {}), emitted.schedule);
    emitted_.back() = std::move(emitted);
  }

  // The plan's next kernel.
  void add_code(KernelCode code, std::string source, const std::string& schedule) {
    if (logging(LogLevel::Decisions)) log(LogLevel::Decisions, concat(code.name, ": ", schedule));
    if (logging(LogLevel::Source)) log(LogLevel::Source, source);
    emitted_.emplace_back();
    compiled_.plan.kernels.push_back(std::move(code));
    compiled_.sources.push_back(std::move(source));
  }

  const Program& program_;
  const AtenGraph& aten_;
  const Target& target_;
  const std::vector<int>& candidates_;
  const TimedProducts& timed_products_;
  const TritonToolchain* triton_;  // null unless kernels are written in Triton
  Specialiser specialise_;
  ComboSplitter split_combo_;
  Compiled& compiled_;
  std::unordered_map<std::string, int> numbers_;
  std::vector<Emitted> emitted_;
};

}  // namespace

std::string without_name(std::string source, const std::string& name) {
  if (const std::size_t at = source.find(name + "("); at != std::string::npos) source.erase(at, name.size());
  return source;
}

std::vector<UnlinkedLaunch> assemble(Program program, const std::vector<MemorySteps>& memory, const AtenGraph& aten,
                                     const Facts& facts, const CompileOptions& options, Compiled& compiled) {
  count_traffic(program);
  Assembler assembler(program, aten, facts, options, compiled);
  Plan& plan = compiled.plan;
  plan.buffers.assign(program.buffers.begin(), program.buffers.end());
  const auto add_steps = [&](const std::vector<Step>& steps) {
    plan.steps.insert(plan.steps.end(), steps.begin(), steps.end());
  };
  for (std::size_t t = 0; t < program.tasks.size(); ++t) {
    Task& task = program.tasks[t];
    add_steps(memory[t].before);
    auto* call = std::get_if<HostCall>(&task.work);
    if (auto* product = std::get_if<MatMul>(&task.work)) {
      const bool on_gpu = program.buffers[product->out.buffer].device == Device::Cuda;
      compiled.library_calls.push_back({task.origins[0], on_gpu ? "cuBLASLt" : "PyTorch", join(task.refusals)});
      plan.steps.emplace_back(std::move(*product));
    } else if (call != nullptr && call->op == kUserLaunch) {
      assembler.add_user_launch(*call, task);
    } else if (call != nullptr) {
      if (!assembler.add_attention(*call, task)) assembler.add_host_call(std::move(*call), task);
    } else if (const std::size_t count = tasks_in_launch(program, t); count > 1 || !task.products.empty()) {
      const std::span<Task> tasks = std::span(program.tasks).subspan(t, count);
      task.products.empty() ? assembler.add_combo(tasks) : assembler.add_products(tasks);
      t += count - 1;
    } else {
      assembler.add_launch(task);
    }
    add_steps(memory[t].after);
  }
  add_steps(memory.back().before);
  plan.symbol_count = program.symbol_count;
  plan.inputs = std::move(program.inputs);
  plan.outputs = std::move(program.outputs);
  return std::move(assembler.unlinked);
}

}  // namespace flyback
