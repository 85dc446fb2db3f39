#include "tuning/products.h"

#include <algorithm>
#include <span>
#include <utility>

#include "codegen/assemble.h"
#include "codegen/cuda/emit_matmul.h"
#include "schedule/candidates.h"
#include "schedule/data_bound.h"
#include "schedule/hopper_products.h"
#include "support/log.h"

namespace flyback {
namespace {

// The candidates below it are the template's tilings.
constexpr int kLibrary = kCandidates;

// The graph with no template, and with one wherever it might gain.
class Alternatives {
 public:
  Alternatives(const AtenGraph& aten, const Facts& facts, const CompileOptions& options)
      : aten_(aten),
        facts_(facts),
        options_(options),
        apart_(compile_to_kernels(aten, facts, options)),
        fused_(apart_),
        known_(fused_, facts),
        model_(hopper_rules(fused_, known_, options.target, options.templates, {})) {
    TimedProducts everywhere;
    for (int node = 0; node < std::ssize(aten.nodes); ++node) everywhere[node] = true;
    launches_ = fuse_products(fused_, hopper_rules(fused_, known_, options.target, options.templates, everywhere));
    std::erase_if(launches_, [&](const ProductLaunch& launch) { return !parts(launch)[0].products[0].has_library(); });
  }

  [[nodiscard]] const std::vector<ProductLaunch>& launches() const { return launches_; }
  [[nodiscard]] std::span<const Task> parts(const ProductLaunch& launch) const {
    return std::span(fused_.tasks).subspan(launch.first, launch.count);
  }

  // The cost model's choice is the default. An Error says why there is no contest.
  [[nodiscard]] Contest contest_for(const ProductLaunch& launch) const {
    const std::vector<Task> together(parts(launch).begin(), parts(launch).end());
    std::vector<Task> replaced;
    for (const int task : launch.replaced) replaced.push_back(apart_.tasks[task]);
    const Compiled library = emit(std::move(replaced), 0);

    Contest contest(library.plan);
    if (!model_.is_quicker(together)) contest.enter(kLibrary, library, library.plan.steps);
    for (int tiling = 0; tiling < kCandidates; ++tiling) {
      const Compiled tiled = emit(together, tiling);
      require_large_enough(tiled.plan, std::get<Launch>(tiled.plan.steps[0]));
      contest.enter(tiling, tiled, tiled.plan.steps);
    }
    contest.enter(kLibrary, library, library.plan.steps);
    return contest;
  }

 private:
  // A plan of these tasks alone, with no steps for memory.
  [[nodiscard]] Compiled emit(std::vector<Task> tasks, int candidate) const {
    CompileOptions options = options_;
    options.candidates.assign(candidate == 0 ? 0 : ranges_of_rows(tasks[0]).size(), candidate);
    const std::vector<MemorySteps> memory(tasks.size() + 1);
    Program program{apart_.symbol_count, apart_.buffers, apart_.inputs, std::move(tasks), {}};
    if (!data_bound_nodes(program).empty()) throw Error("its indices need real data");
    Compiled compiled;
    assemble(std::move(program), memory, aten_, facts_, options, compiled);
    return compiled;
  }

  const AtenGraph& aten_;
  const Facts& facts_;
  const CompileOptions& options_;
  Program apart_;
  Program fused_;
  Specialiser known_;
  ProductRules model_;
  std::vector<ProductLaunch> launches_;
};

}  // namespace

TimedProducts tune_products(const AtenGraph& aten, const Facts& facts, const CompileOptions& options,
                            Referee& referee) {
  if (options.triton || options.templates != Templates::WhereQuicker || !has_templates(options.target)) return {};
  const Alternatives alternatives(aten, facts, options);
  const std::vector<ProductLaunch>& launches = alternatives.launches();
  const std::vector<Outcome> outcomes =
      referee.decide(static_cast<int>(launches.size()), [&](int k) { return alternatives.contest_for(launches[k]); });
  TimedProducts timed;
  for (std::size_t k = 0; k < launches.size(); ++k) {
    const std::span<const Task> parts = alternatives.parts(launches[k]);
    const int node = parts[0].products[0].origin;
    log(LogLevel::Decisions,
        concat(aten.nodes[node].op, " at node ", node, ", the template against cuBLASLt: ", outcomes[k].note));
    if (!outcomes[k].winner) continue;
    for (const Task& part : parts) {
      for (const Product& product : part.products) timed[product.origin] = outcomes[k].winner != kLibrary;
    }
  }
  return timed;
}

}  // namespace flyback
