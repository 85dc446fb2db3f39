// A CPU combo. Its work items stand for shares of the whole, and a thread does its share of every part, so the load is
// as even, and the caches as warm, as with a launch for each.
#include <algorithm>

#include "codegen/c_text.h"
#include "codegen/combo.h"

namespace flyback {
namespace {

// The items into which a thread's worth of work is cut, so that tiny parts do not add up to a parallel region.
constexpr std::int64_t kShares = 256;

}  // namespace

EmittedCombo emit_cpu_combo(std::span<const ComboFunction> functions, const std::string& name) {
  EmittedCombo combo{{}, "in one parallel region", {name, Device::Cpu, {}, 0, {}}, {-1, {}, 0, kShares, 0}};
  Launch& launch = combo.launch;
  const auto add = [&](const Parameter& parameter, const LaunchArgument& argument) {
    combo.code.parameters.push_back(parameter);
    launch.arguments.push_back(argument);
  };
  const Parameter size{Parameter::Kind::Size, DType::Int64, false, {}};
  std::size_t parts = 0;
  for (const ComboFunction& function : functions) parts += function.parts.size();

  CodeWriter code;
  code.line("#include \"flyback/combo.h\"");
  code.line();
  code.open("extern \"C\" __attribute__((visibility(\"default\"))) int ", name,
            "(void* const* arguments, fb::i64 begin, fb::i64 end, void* scratch)");
  code.line("fb::Shares shares(arguments, begin, end, scratch, ", parts, ");");
  add(size, {});
  for (const ComboFunction& function : functions) {
    const auto passed = std::ranges::count_if(function.parameters, &Parameter::passed_bytes);
    code.line("shares.run(", qualified_name(function), ", ", function.parts.size(), ", ", passed, ");");
    for (const ComboFunction::Part& part : function.parts) {
      add(size, {-1, part.work});
      for (std::size_t k = 0; k < part.arguments.size(); ++k) add(function.parameters[k], part.arguments[k]);
      launch.work += ceil_div(part.work * kShares, max(part.grain, 1));
      launch.scratch_bytes = max(launch.scratch_bytes, part.scratch_bytes);
    }
  }
  launch.arguments[0].value = launch.work;
  code.line("return shares.status();");
  code.close();
  combo.source = concat(joined_sources(functions), '\n', code.text());
  return combo;
}

}  // namespace flyback
