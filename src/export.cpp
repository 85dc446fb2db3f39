#include "export.h"

#include <algorithm>
#include <utility>

#include "codegen/headers.h"
#include "compile.h"
#include "passes/retarget.h"
#include "toolchain/build.h"
#include "toolchain/nvrtc_api.h"

namespace flyback {
namespace {

// A variant whose kernels are not built yet.
struct Draft {
  Variant variant;
  std::vector<std::vector<std::string>> sources;  // by plan and kernel
};

Routine routine_of(const AtenGraph& aten, const AtenNode& node) {
  const auto graph_at = [&](int position) {
    return static_cast<int>(std::get<std::int64_t>(node.arguments.at(position).argument.value));
  };
  if (node.op == "higher_order.cond") return Branch{graph_at(1), graph_at(2)};
  if (node.op == "higher_order.while_loop") return Loop{graph_at(0), graph_at(1)};
  if (node.op == "flyback.require") return Requirement{std::get<std::string>(node.arguments.at(1).argument.value)};
  if (node.op == "aten._local_scalar_dense.default" &&
      aten.values[node.results.at(0)].kind == AtenValue::Kind::Integer) {
    return ReadInteger{};
  }
  return {};
}

// Gives each call its routine, and returns the ops that have none.
std::vector<Fallback> assign_routines(const AtenGraph& aten, Compiled& compiled) {
  std::vector<Fallback> left = std::move(compiled.fallbacks);
  for (Step& step : compiled.plan.steps) {
    auto* call = std::get_if<HostCall>(&step);
    if (call == nullptr || call->is_library || std::holds_alternative<ReserveRandom>(call->routine)) continue;
    call->routine = routine_of(aten, aten.nodes[call->callee]);
    if (!std::holds_alternative<std::monostate>(call->routine)) {
      std::erase_if(left, [&](const Fallback& fallback) { return fallback.node == call->callee; });
    }
  }
  return left;
}

// No size may be assumed to stay as it was traced.
Facts facts_for(const AtenGraph& aten, bool is_aligned, bool is_small) {
  Facts facts = traced_facts(aten);
  std::ranges::fill(facts.symbols, Assumptions{.fits_32_bits = is_small});
  if (!is_aligned) facts.aligned_inputs.assign(facts.aligned_inputs.size(), false);
  facts.small_indices = is_small;
  return facts;
}

Draft draft_variant(const Bundle& bundle, const std::vector<ExportedGraph>& graphs, const CompileOptions& options,
                    std::vector<RefusedOp>& refusals) {
  const Target& target = options.target;
  Draft draft;
  draft.variant.target = target;
  std::vector<BundledPlan>& plans = draft.variant.plans;
  for (int index = 0; index < std::ssize(graphs); ++index) {
    AtenGraph aten = retarget(graphs[index].aten, target.compute_capability != 0 ? Device::Cuda : Device::Cpu);
    aten.standalone = true;
    const auto add_plan = [&](bool is_entry, bool is_small) {
      Compiled compiled = compile_to_source(aten, facts_for(aten, is_entry, is_small), options);
      std::vector<Fallback> left = assign_routines(aten, compiled);
      // Only the plan for huge sizes is at stake: a Triton kernel may not compile with 64-bit integers.
      if (!left.empty() && is_entry && !is_small) return;
      for (Fallback& op : left) refusals.push_back({index, op.node, std::move(op.reason)});
      if (is_entry) {
        compiled.plan.input_names = bundle.inputs;
        draft.variant.entries.push_back(static_cast<int>(plans.size()));
      }
      plans.push_back({std::move(compiled.plan), graphs[index].weights});
      draft.sources.push_back(std::move(compiled.sources));
    };
    const bool is_model = index + 1 == std::ssize(graphs);
    add_plan(is_model, is_model);
    const auto guards_a_size = [](const Guard& guard) { return guard.buffer < 0; };
    if (is_model && std::ranges::any_of(guards_of(plans.back().plan), guards_a_size)) add_plan(true, false);
  }
  return draft;
}

Variant build(Draft draft) {
  Variant& variant = draft.variant;
  std::vector<BuildRequest> requests;
  std::vector<std::string*> outputs;
  const auto request = [&](KernelCode& kernel, const std::string& source) {
    const bool on_gpu = kernel.device == Device::Cuda;
    requests.push_back({kernel.device, kernel.name, source, headers_for(kernel.device)});
    outputs.push_back(&kernel.binary);
    if (!on_gpu || kernel.needs.needs_exact_chip) return;
    requests.push_back({kernel.device, kernel.name, source, cuda_headers(), true});
    outputs.push_back(&kernel.ptx);
  };
  for (std::size_t p = 0; p < variant.plans.size(); ++p) {
    std::vector<KernelCode>& kernels = variant.plans[p].plan.kernels;
    for (std::size_t k = 0; k < kernels.size(); ++k) {
      if (kernels[k].binary.empty()) request(kernels[k], draft.sources[p][k]);  // or else Triton has built it
    }
  }
  if (variant.target.compute_capability != 0) {
    constexpr int kCopyThreads = 256;
    variant.strided_copy = {"strided_copy", Device::Cuda, {}, kCopyThreads, {}};
    request(variant.strided_copy, "#include \"flyback/strided_copy.cuh\"\n");
    variant.nvrtc_major = nvrtc_api().major;
  }
  std::vector<BuildResult> results = build_kernels(requests, variant.target);
  for (std::size_t k = 0; k < results.size(); ++k) *outputs[k] = std::move(results[k].binary);
  return std::move(variant);
}

}  // namespace

std::vector<Target> export_targets(const std::vector<std::string>& names) {
  std::vector<Target> targets;
  const auto add = [&](const Target& target) {
    const auto is_same = [&](const Target& other) {
      return other.isa == target.isa && other.compute_capability == target.compute_capability;
    };
    if (std::ranges::none_of(targets, is_same)) targets.push_back(target);
  };
  for (const std::string& name : names) {
    const Target target = parse_target(name);
    if (target.compute_capability != 0) {
      add({.compute_capability = target.compute_capability});
    } else if (name == "cpu" && target.isa != CpuIsa::Portable) {
      add({.isa = CpuIsa::Avx2});
      add({.isa = CpuIsa::Avx512});
    } else {
      add(target);
    }
  }
  if (targets.empty()) throw InputError("the list of targets is empty");
  return targets;
}

std::vector<RefusedOp> add_variants(Bundle& bundle, const std::vector<ExportedGraph>& graphs,
                                    const std::vector<Target>& targets,
                                    const std::shared_ptr<const TritonToolchain>& triton) {
  std::vector<RefusedOp> refusals;
  std::vector<Draft> drafts;
  drafts.reserve(targets.size());
  for (const Target& target : targets) {
    drafts.push_back(draft_variant(bundle, graphs, {.target = target, .triton = triton}, refusals));
  }
  if (!refusals.empty()) return refusals;
  for (Draft& draft : drafts) bundle.variants.push_back(build(std::move(draft)));
  return {};
}

}  // namespace flyback
