#include "tuning/launch_times.h"

#include <algorithm>

#include "support/interrupt.h"

namespace flyback {

std::vector<std::optional<double>> time_launches(const Compiled& compiled, const Stopwatch& stopwatch) {
  const auto needs_real_data = [&](int node) { return std::ranges::binary_search(compiled.data_bound_nodes, node); };
  Contest blank(compiled.plan);
  blank.draw_from_any_seed(compiled.plan);
  std::map<std::string, double> known;
  std::vector<std::optional<double>> times;
  for (const Step& step : compiled.plan.steps) {
    if (!std::holds_alternative<Launch>(step)) continue;
    stop_if_interrupted();
    const KernelReport& launch = compiled.launches.at(times.size());
    std::optional<double>& time = times.emplace_back();
    if (launch.is_users || std::ranges::any_of(launch.nodes, needs_real_data)) continue;
    try {
      Contest alone = blank;
      alone.enter(0, compiled, {&step, 1});
      if (!known.contains(alone.key())) known[alone.key()] = std::ranges::min(stopwatch.time(alone.trial()).at(0));
      time = known[alone.key()];
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): its sizes depend on data, or there is no memory to spare
    }
  }
  return times;
}

}  // namespace flyback
