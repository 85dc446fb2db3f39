#include "compile.h"

#include <algorithm>
#include <chrono>
#include <memory>

#include "codegen/assemble.h"
#include "codegen/headers.h"
#include "codegen/user_launch.h"
#include "passes/retarget.h"
#include "schedule/collectives.h"
#include "schedule/column_sums.h"
#include "schedule/combos.h"
#include "schedule/data_bound.h"
#include "schedule/elide_copies.h"
#include "schedule/epilogues.h"
#include "schedule/fusion.h"
#include "schedule/hopper_products.h"
#include "schedule/late_results.h"
#include "schedule/memory.h"
#include "schedule/split_reductions.h"
#include "schedule/stages.h"
#include "schedule/triton_schedule.h"
#include "support/interrupt.h"
#include "support/log.h"
#include "toolchain/build.h"

namespace flyback {
namespace {

// Times each pass from the end of the one before, and shows what it made.
class PassLog {
 public:
  explicit PassLog(Compiled& compiled) : compiled_(compiled) {}

  template <class Ir>
  void done(const char* pass, const Ir& ir) {
    const double seconds = std::chrono::duration<double>(Clock::now() - start_).count();
    compiled_.timings.emplace_back(pass, seconds);
    log(LogLevel::Timings, concat(pass, ": ", static_cast<std::int64_t>(seconds * 1e6), " us"));
    if (logging(LogLevel::Source)) {
      if (std::string text = to_string(ir); text != shown_) log(LogLevel::Source, shown_ = std::move(text));
    }
    stop_if_interrupted();
    start_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Compiled& compiled_;
  Clock::time_point start_ = Clock::now();
  std::string shown_;
};

void report_fallbacks(const AtenGraph& aten, const std::vector<Fallback>& fallbacks, bool refuse) {
  if (fallbacks.empty()) return;
  const std::string list = join(fallbacks, "\n", [&](const Fallback& fallback) {
    return concat("  ", aten.nodes[fallback.node].op, ": ", fallback.reason);
  });
  if (refuse) throw FallbackError("the option fallback=\"error\" is set, and PyTorch would have to run:\n" + list);
  log(LogLevel::Decisions, "left to PyTorch:\n" + list);
}

void build(Compiled& compiled, const Target& target) {
  std::vector<KernelCode>& kernels = compiled.plan.kernels;
  std::vector<BuildRequest> requests;
  std::vector<std::string*> binaries;
  for (std::size_t k = 0; k < kernels.size(); ++k) {
    if (!kernels[k].binary.empty()) continue;  // Triton has built it
    binaries.push_back(&kernels[k].binary);
    const Device device = kernels[k].device;
    requests.push_back({device, kernels[k].name, compiled.sources[k], headers_for(device)});
  }
  std::vector<BuildResult> results = build_kernels(requests, target);
  for (std::size_t k = 0; k < results.size(); ++k) {
    *binaries[k] = std::move(results[k].binary);
    ++(results[k].from_cache ? compiled.cache_hits : compiled.kernels_built);
  }
}

// Triton's programs cannot share a row.
Target without_clusters(Target target) {
  target.compute_capability = std::min(target.compute_capability, 89);
  return target;
}

Program make_kernels(const AtenGraph& aten, const Facts& facts, const CompileOptions& options, Compiled& compiled,
                     PassLog& passes) {
  const Templates templates = options.triton ? Templates::Never : options.templates;
  Lowered lowered = lower(aten, facts, options.target, templates);
  report_fallbacks(aten, lowered.fallbacks, options.refuse_fallbacks);
  compiled.fallbacks = std::move(lowered.fallbacks);
  compiled.plan.multiprocessors_symbol = lowered.multiprocessors_symbol;
  verify(lowered.graph);
  passes.done("lower", lowered.graph);

  Program program = make_stages(lowered.graph);
  passes.done("stage", program);
  // Before fusion, which would bury the copies in larger kernels.
  elide_copies(program);
  passes.done("elide copies", program);
  const bool has_column_sums = aten.is_backward && !options.triton && set_column_sums_apart(program, options.target);
  // Before fusion too: only a kernel with a single reduction can be split.
  split_reductions(program, options.triton ? without_clusters(options.target) : options.target);
  passes.done("split reductions", program);
  fuse(program);
  if (has_column_sums) {
    fold_column_sums(program, options.target);
    fuse(program);
  }
  return program;
}

Compiled run_passes(const AtenGraph& aten, const Facts& facts, const CompileOptions& options) {
  Compiled compiled;
  PassLog passes(compiled);
  Program program = make_kernels(aten, facts, options, compiled, passes);
  const Specialiser known(program, facts);
  fuse_products(program, options.triton
                             ? triton_rules(program)
                             : hopper_rules(program, known, options.target, options.templates, options.timed_products));
  compiled.data_bound_nodes = data_bound_nodes(program);
  passes.done("fuse", program);
  accept_donations(program, aten.donated_inputs);
  if (aten.is_backward) put_off_large_results(program);
  overlap_collectives(program);
  form_combos(program);
  passes.done("form combos", program);
  const std::vector<MemorySteps> memory = plan_memory(program);
  passes.done("plan memory", program);

  const std::vector<UnlinkedLaunch> in_triton = assemble(std::move(program), memory, aten, facts, options, compiled);
  passes.done("emit", compiled.plan);
  // Only its binary tells how a Triton kernel is launched.
  if (!in_triton.empty()) {
    build_triton_kernels(compiled, in_triton, options);
    passes.done("build", compiled.plan);
  }
  return compiled;
}

}  // namespace

Facts traced_facts(const AtenGraph& aten) {
  Facts facts;
  facts.symbols.resize(static_cast<std::size_t>(aten.symbol_count));
  const auto note = [&](const Expr& size) {
    const Atom* atom = size.as_atom();
    if (atom != nullptr && atom->kind == AtomKind::Symbol) facts.symbols[atom->id] = Assumptions::of(atom->hint);
  };
  for (const int input : aten.inputs) {
    const AtenValue& value = aten.values[input];
    note(value.integer);
    for (const Expr& size : value.layout.sizes) note(size);
    for (const Expr& stride : value.layout.strides) note(stride);
    facts.aligned_inputs.push_back(Assumptions::of(value.layout.offset.hint() * bytes_of(value.dtype)).multiple_of_16);
  }
  return facts;
}

Program compile_to_kernels(const AtenGraph& aten, const Facts& facts, const CompileOptions& options) {
  Compiled unwanted;
  PassLog passes(unwanted);
  return make_kernels(aten, facts, options, unwanted, passes);
}

Compiled compile_to_source(const AtenGraph& aten, const Facts& facts, const CompileOptions& options) {
  try {
    return options.retarget_to_gpu ? run_passes(retarget(aten, Device::Cuda), facts, options)
                                   : run_passes(aten, facts, options);
  } catch (const UnlaunchableKernel& unlaunchable) {
    AtenGraph without = aten;
    std::shared_ptr<const UserKernel>& kernel = without.nodes[unlaunchable.node].user_kernel;
    UserKernel declined = *kernel;
    declined.obstacle = unlaunchable.what();
    kernel = std::make_shared<const UserKernel>(std::move(declined));
    return compile_to_source(without, facts, options);
  }
}

Compiled compile(const AtenGraph& aten, const Facts& facts, const CompileOptions& options) {
  Compiled compiled = compile_to_source(aten, facts, options);
  PassLog passes(compiled);
  build(compiled, options.target);
  passes.done("build", compiled.plan);
  return compiled;
}

}  // namespace flyback
