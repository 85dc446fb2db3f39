#include "autotune.h"

#include <chrono>

#include "support/log.h"
#include "tuning/products.h"
#include "tuning/schedules.h"

namespace flyback {

Compiled compile_tuned(const AtenGraph& aten, const Facts& facts, CompileOptions options, const Stopwatch& stopwatch) {
  const auto start = std::chrono::steady_clock::now();
  Referee referee(options.target, stopwatch);
  // First, since it settles which kernels there are.
  options.timed_products = tune_products(aten, facts, options, referee);
  const std::vector<Outcome> outcomes = tune_schedules(aten, facts, options, referee);
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;

  options.candidates.clear();
  for (const Outcome& outcome : outcomes) options.candidates.push_back(outcome.winner.value_or(0));
  Compiled compiled = compile(aten, facts, options);
  compiled.timings.emplace_back("tune", spent.count());
  compiled.kernels_built += referee.kernels_built;
  for (KernelReport& launch : compiled.launches) launch.schedule += "; " + outcomes.at(launch.kernel).note;
  for (std::size_t k = 0; k < outcomes.size(); ++k) {
    log(LogLevel::Decisions, concat(compiled.plan.kernels[k].name, ": ", outcomes[k].note));
  }
  return compiled;
}

}  // namespace flyback
