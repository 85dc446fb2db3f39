#include "tuning/schedules.h"

#include <algorithm>
#include <utility>

#include "schedule/candidates.h"
#include "support/log.h"

namespace flyback {
namespace {

// For each kernel, the step that launches it on the most memory.
std::vector<int> largest_launches(const Plan& plan) {
  std::vector<int> steps(plan.kernels.size(), -1);
  std::vector<std::int64_t> most(plan.kernels.size(), -1);
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    const auto* launch = std::get_if<Launch>(&plan.steps[step]);
    if (launch == nullptr || typical_bytes(plan, *launch) <= most[launch->kernel]) continue;
    most[launch->kernel] = typical_bytes(plan, *launch);
    steps[launch->kernel] = step;
  }
  return steps;
}

// The graph under each candidate; empty for one that could not be emitted.
std::vector<Compiled> emit_variants(const AtenGraph& aten, const Facts& facts, CompileOptions options) {
  options.candidates.clear();
  std::vector<Compiled> variants;
  const std::size_t kernels = variants.emplace_back(compile_to_source(aten, facts, options)).plan.kernels.size();
  for (int candidate = 1; candidate < kCandidates && kernels > 0; ++candidate) {
    options.candidates.assign(kernels, candidate);
    try {
      variants.push_back(compile_to_source(aten, facts, options));
    } catch (const Error& error) {
      log(LogLevel::Decisions, concat("candidate ", candidate, " is left out: ", error.what()));
      variants.emplace_back();
    }
  }
  return variants;
}

// These throw an Error that says why the kernel is not timed.
void require_worth_timing(const Compiled& compiled, int kernel, int step) {
  const Plan& plan = compiled.plan;
  const bool is_users = !plan.kernels[kernel].binary.empty() && !compiled.triton_forms.contains(kernel);
  if (step < 0 || is_users) throw Error("it has one schedule");
  require_large_enough(plan, std::get<Launch>(plan.steps[step]));
  const auto needs_real_data = [&](int node) { return std::ranges::binary_search(compiled.data_bound_nodes, node); };
  for (const KernelReport& launch : compiled.launches) {
    if (launch.kernel == kernel && std::ranges::any_of(launch.nodes, needs_real_data)) {
      throw Error("its indices need real data");
    }
  }
}

Contest contest_for(const std::vector<Compiled>& variants, int kernel, int step) {
  require_worth_timing(variants[0], kernel, step);
  const Plan& first = variants[0].plan;
  Contest contest(first);
  for (int candidate = 0; candidate < std::ssize(variants); ++candidate) {
    const Plan& plan = variants[candidate].plan;
    if (plan.steps.size() != first.steps.size() || plan.kernels.size() != first.kernels.size()) continue;
    const auto* launch = std::get_if<Launch>(&plan.steps[step]);
    if (launch != nullptr && launch->kernel == kernel)
      contest.enter(candidate, variants[candidate], {&plan.steps[step], 1});
  }
  return contest;
}

}  // namespace

std::vector<Outcome> tune_schedules(const AtenGraph& aten, const Facts& facts, CompileOptions options,
                                    Referee& referee) {
  const std::vector<Compiled> variants = emit_variants(aten, facts, std::move(options));
  const std::vector<int> steps = largest_launches(variants[0].plan);
  return referee.decide(static_cast<int>(steps.size()),
                        [&](int kernel) { return contest_for(variants, kernel, steps[kernel]); });
}

}  // namespace flyback
