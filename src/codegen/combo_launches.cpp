#include "codegen/combo_launches.h"

#include "schedule/families.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr int kMostStaticSharedBytes = 48 * 1024;
constexpr std::size_t kMostFunctions = 16;

// What is left of a launch's limits.
struct Room {
  int parameter_bytes = kMostParameterBytes;
  int shared_bytes = kMostStaticSharedBytes;
};

}  // namespace

const ComboSplitter::Function& ComboSplitter::function_for(const Kernel& kernel, const Specialisation& parameters) {
  const auto [known, is_new] = functions_.try_emplace(identity_of(concat(kernel.device, kernel), parameters));
  if (is_new) {
    verify(kernel);
    // Named by its content, so that a combo comes from the cache whatever else the graph holds.
    const std::string name = concat("part", std::hash<std::string>()(known->first));
    known->second = {name, kernel.device == Device::Cuda ? emit_cuda_part(kernel, parameters, name, target_)
                                                         : emit_cpu(kernel, parameters, name, target_)};
  }
  return known->second;
}

std::vector<ComboLaunch> ComboSplitter::operator()(const std::vector<Specialised>& parts) {
  std::vector<ComboLaunch> launches(1);
  Room room;
  for (Family& family : find_families(parts)) {
    const auto& [name, emitted] = function_for(family.kernel, family.parameters);
    const bool on_gpu = family.kernel.device == Device::Cuda;
    const int part_bytes = on_gpu ? parameter_bytes_of_part(family.parameters) : 0;
    for (std::size_t next = 0; next < family.parts.size();) {
      // Each column may start with padding, which is less than one more row.
      if (!launches.back().parts.empty() &&
          (room.parameter_bytes < 2 * part_bytes || room.shared_bytes < emitted.static_shared_bytes ||
           launches.back().functions.size() == kMostFunctions)) {
        launches.emplace_back();
        room = {};
      }
      room.parameter_bytes -= part_bytes;
      room.shared_bytes -= emitted.static_shared_bytes;
      ComboLaunch& launch = launches.back();
      ComboFunction function{name, emitted.source, family.parameters, {}};
      do {
        const std::vector<LaunchArgument>& arguments = family.arguments[next];
        function.parts.push_back({arguments, in_plan(emitted.work, arguments), in_plan(emitted.grain, arguments),
                                  in_plan(emitted.scratch_bytes, arguments)});
        launch.parts.push_back(family.parts[next++]);
        room.parameter_bytes -= part_bytes;
      } while (next < family.parts.size() && room.parameter_bytes >= part_bytes);
      launch.schedules += concat(launch.functions.empty() ? "" : "; ", function.parts.size(), " of ", emitted.schedule);
      launch.functions.push_back(std::move(function));
    }
  }
  return launches;
}

}  // namespace flyback
