#include "runtime/replay/sources.h"

#include <algorithm>
#include <map>
#include <utility>
#include <variant>

namespace flyback {

Sources::Sources(const Plan& plan, const Span& span, const Stretch& stretch) : sources_{{Source::Kind::Arena}} {
  using Kind = Source::Kind;
  std::map<std::pair<Kind, int>, std::size_t> places{{{Kind::Arena, -1}, kArena}};
  for (const Stretch::Placement& placement : stretch.placed) places[{Kind::Buffer, placement.buffer}] = kArena;

  for (std::size_t user = 0; user < stretch.work.size(); ++user) {
    const auto use = [&](Kind kind, int id = -1) {
      const auto [place, is_new] = places.try_emplace({kind, id}, sources_.size());
      if (is_new) sources_.push_back({kind, id});
      std::vector<std::size_t>& users = sources_[place->second].users;
      if (users.empty() || users.back() != user) users.push_back(user);
    };
    std::vector<int> symbols;
    const Step& step = plan.steps[stretch.work[user]];
    if (const auto* launch = std::get_if<Launch>(&step)) {
      const Specialisation& parameters = plan.kernels[launch->kernel].parameters;
      for (std::size_t index = 0; index < parameters.size(); ++index) {
        const Parameter& parameter = parameters[index];
        const LaunchArgument& argument = launch->arguments[index];
        if (parameter.passed_bytes() == 0) continue;
        collect_symbols(argument.value, symbols);
        if (parameter.kind == Parameter::Kind::Scalar) {
          sources_.push_back({Kind::Scalar, argument.buffer, &argument.value, parameter.dtype, {user}});
        } else if (parameter.kind == Parameter::Kind::Faults) {
          use(Kind::Faults);
        } else if (parameter.takes_buffer()) {
          use(Kind::Buffer, argument.buffer);
        }
      }
      for (const TensorMap& map : launch->maps) {
        for (const Expr& size : map.sizes) collect_symbols(size, symbols);
        for (const Expr& stride : map.byte_strides) collect_symbols(stride, symbols);
      }
    }
    for (const TensorRef& tensor : library_tensors(plan, step)) {
      use(Kind::Arena);  // for the workspace
      use(Kind::Buffer, tensor.buffer);
      collect_symbols(tensor.layout.offset, symbols);
    }
    for (const int symbol : symbols) {
      if (std::ranges::count(span.symbols, symbol) == 0) use(Kind::Symbol, symbol);
    }
  }
}

void Sources::read(const RunValues& values, const std::byte* arena, Host& host, Snapshot& snapshot) const {
  const auto word_of = [&](const Source& source) -> std::uint64_t {
    switch (source.kind) {
      case Source::Kind::Arena: return reinterpret_cast<std::uintptr_t>(arena);
      case Source::Kind::Buffer: return reinterpret_cast<std::uintptr_t>(values.buffers[source.id].data);
      case Source::Kind::Symbol: return values.sizes[source.id];
      case Source::Kind::Scalar: return values.scalar(source.id, values.sizes.value_of(*source.offset), source.dtype);
      case Source::Kind::Faults: return reinterpret_cast<std::uintptr_t>(host.fault_word());
    }
    return 0;
  };
  snapshot.resize(sources_.size());
  std::ranges::transform(sources_, snapshot.begin(), word_of);
}

}  // namespace flyback
