#include "codegen/triton/build.h"

#include <map>
#include <utility>

namespace flyback {

void build_triton_kernels(Compiled& compiled, const std::vector<UnlinkedLaunch>& launches,
                          const CompileOptions& options) {
  std::vector<TritonSource> sources;
  std::map<int, std::size_t> places;  // among the sources, by kernel
  for (const auto& [kernel, form] : compiled.triton_forms) {
    places[kernel] = sources.size();
    sources.push_back(form.source);
  }
  const std::vector<BuiltTriton> built = options.triton->build(sources, options.target);
  for (const BuiltTriton& each : built) ++(each.from_cache ? compiled.cache_hits : compiled.kernels_built);

  for (const auto& [step, call] : launches) {
    auto& launch = std::get<Launch>(compiled.plan.steps[step]);
    const int kernel = launch.kernel;
    const TritonBinary& binary = built.at(places.at(kernel)).binary;
    // The runtime checks a grid and a tensor map as it launches, so the conditions need no step of their own.
    LinkedTriton linked = link_triton(binary, call, options.target, [&](const Buffer&) -> int {
      throw ToolchainError(
          concat("this Triton wants scratch memory for ", binary.name, ", which flyback did not plan"));
    });
    launch = std::move(linked.launch);
    launch.kernel = kernel;
    compiled.plan.kernels[kernel] = std::move(linked.code);
    std::vector<int>& arguments = compiled.triton_forms[kernel].arguments;
    arguments.clear();
    for (std::size_t k = 0; k < call.arguments.size(); ++k) {
      if (call.arguments[k].parameter.kind != Parameter::Kind::Reach) arguments.push_back(linked.first_arguments[k]);
    }
  }
}

}  // namespace flyback
