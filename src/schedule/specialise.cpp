#include "schedule/specialise.h"

#include <algorithm>
#include <memory>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr std::int64_t kMultiple = 16;
// A GPU thread may count this far past the last point before it finds that it has nothing to do.
constexpr std::int64_t kOvershoot = 1 << 20;

// Calls visit(buffer, storage, index, is_written) on each load and write.
template <class Visit>
void for_each_access(Kernel& kernel, const Visit& visit) {
  for (Instr& instr : kernel.body) {
    if (instr.kind == InstrKind::Load) visit(instr.buffer, instr.storage, instr.index, false);
  }
  for (Write& write : kernel.writes) {
    if (write.buffer >= 0) visit(write.buffer, write.storage, write.index, true);  // or it is a function's result
  }
}

// In order of first use.
std::vector<Atom> symbols_of(const Kernel& kernel) {
  std::vector<Atom> symbols;
  std::function<void(const Expr&)> scan = [&](const Expr& e) {
    e.for_each_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Loaded) scan(atom.left);
      if (atom.kind == AtomKind::Symbol && std::ranges::count(symbols, atom.id, &Atom::id) == 0)
        symbols.push_back(atom);
    });
  };
  for (const Axis& axis : kernel.axes) scan(axis.extent);
  for_each_index(kernel, scan);
  return symbols;
}

// Whether knowing that a symbol is a multiple of 16 could widen an access. Each such assumption that fails costs a
// build.
bool hinders_vectors(const Kernel& kernel, int symbol) {
  const AccessPattern pattern = access_pattern(kernel);
  bool hinders = false;
  const auto check = [&](const Expr& e) {
    for (const Term& term : e.terms()) {
      hinders |= term.coefficient % 8 != 0 && Expr::of(term).mentions(AtomKind::Symbol, symbol);
    }
  };
  for (const int axis : {pattern.vector_axis, pattern.transposed_axis}) {
    if (axis >= 0) check(kernel.axes[axis].extent);
  }
  for_each_index(kernel, check);
  return hinders;
}

}  // namespace

Expr Specialised::in_plan(const Expr& size) const { return flyback::in_plan(size, arguments); }

Expr in_plan(const Expr& size, const std::vector<LaunchArgument>& arguments) {
  return size.substitute([&](const Atom& symbol) { return arguments[symbol.id].value; });
}

std::string identity_of(std::string key, const Specialisation& parameters) {
  for (const Parameter& p : parameters) {
    key += concat(static_cast<int>(p.kind), p.dtype, int{p.written}, int{p.assumed.multiple_of_16},
                  int{p.assumed.equal_to_1}, int{p.assumed.fits_32_bits});
  }
  return key;
}

Specialiser::Specialiser(const Program& program, const Facts& facts)
    : program_(program), facts_(facts), from_inputs_(program.symbol_count) {
  // The runtime copies a host call's result that breaks the assumption, which would part a view from its base.
  for (const ProgramBuffer& buffer : program.buffers) is_aligned_.push_back(buffer.may_alias.empty());
  const auto note = [&](const Expr& size) {
    const Atom* atom = size.as_atom();
    if (atom != nullptr && atom->kind == AtomKind::Symbol) from_inputs_[atom->id] = true;
  };
  for (std::size_t i = 0; i < program.inputs.size(); ++i) {
    const Binding& input = program.inputs[i];
    note(input.integer);
    if (input.kind != Binding::Kind::Tensor) continue;
    is_aligned_[input.buffer] = facts.aligned_inputs[i];
    std::ranges::for_each(program.buffers[input.buffer].layout.sizes, note);
    std::ranges::for_each(program.buffers[input.buffer].layout.strides, note);
  }
}

Assumptions Specialiser::known_of(const Atom& symbol) const {
  return from_inputs_[symbol.id] ? facts_.symbols[symbol.id] : Assumptions{};
}

Assumptions Specialiser::known_of(const Expr& size) const {
  if (size.is_constant()) return Assumptions::of(size.constant());
  if (const Atom* atom = size.as_atom(); atom != nullptr && atom->kind == AtomKind::Symbol) return known_of(*atom);
  bool can_guard = true;
  size.for_each_atom([&](const Atom& atom) { can_guard &= atom.kind != AtomKind::Symbol || from_inputs_[atom.id]; });
  if (!can_guard) return {};
  // Only what follows from the facts, so that a guard which fails always weakens one of them.
  const Expr known = size.substitute([&](const Atom& atom) -> std::optional<Expr> {
    const Assumptions assumed = known_of(atom);
    if (assumed.equal_to_1) return 1;
    if (!assumed.multiple_of_16) return std::nullopt;
    return Expr::symbol(atom.id, {}, atom.hint / kMultiple) * kMultiple;
  });
  return {is_multiple(known, kMultiple), known == 1, facts_.small_indices && Assumptions::of(size.hint()).fits_32_bits};
}

void Specialiser::add_pointers(Specialised& result) const {
  const bool on_gpu = result.kernel.device == Device::Cuda;
  std::vector<std::int64_t> offsets;
  for_each_access(result.kernel, [&](int& buffer, DType storage, const Expr& index, bool is_written) {
    const auto k = static_cast<std::size_t>(std::ranges::find(result.arguments, buffer, &LaunchArgument::buffer) -
                                            result.arguments.begin());
    const bool by_value = on_gpu && program_.buffers[buffer].device == Device::Cpu;
    // An offset moves into the argument, so that equal work on different slices shares a kernel.
    const std::int64_t offset =
        by_value ? index.constant() : std::max<std::int64_t>(index.constant(), 0) / kMultiple * kMultiple;
    if (k == offsets.size()) {
      const Assumptions assumed{.multiple_of_16 = on_gpu && !by_value && is_aligned_[buffer]};
      result.parameters.push_back(
          {by_value ? Parameter::Kind::Scalar : Parameter::Kind::Pointer, storage, false, assumed});
      result.arguments.push_back({buffer, 0});
      offsets.push_back(offset);
    }
    result.parameters[k].written |= is_written;
    offsets[k] = std::min(offsets[k], offset);
    buffer = static_cast<int>(k);
  });
  for_each_access(result.kernel, [&](int& k, DType, Expr& index, bool) { index = index - offsets[k]; });
  for (std::size_t k = 0; k < offsets.size(); ++k) result.arguments[k].value = offsets[k];
}

// A bound on the kernel's indices that a guard can hold to 32 bits, if it is expected to fit.
std::optional<Expr> Specialiser::small_reach(const Kernel& kernel) const {
  Expr reach = max(kernel.points(false), kernel.points(true));
  for (const Axis& axis : kernel.axes) reach = max(reach, magnitude(axis.extent));
  for_each_index(kernel, [&](const Expr& index) { reach = max(reach, magnitude(index)); });
  reach += kOvershoot;
  const auto fits = [](std::int64_t value) { return value > 0 && Assumptions::of(value).fits_32_bits; };
  if (fits(reach.range().high)) return reach.range().high;
  bool can_guard = facts_.small_indices && fits(reach.hint());
  reach.for_each_atom(
      [&](const Atom& atom) { can_guard &= atom.kind != AtomKind::Symbol || known_of(atom).fits_32_bits; });
  return can_guard ? std::optional(reach) : std::nullopt;
}

void Specialiser::add_sizes(Specialised& result, bool indices_are_small) const {
  const Kernel& kernel = result.kernel;
  const std::vector<Atom> symbols = symbols_of(kernel);
  if (symbols.empty()) return;
  std::vector<Expr> renamed;
  for (const Atom& symbol : symbols) {
    Assumptions assumed = kernel.device == Device::Cuda ? known_of(symbol) : Assumptions{};
    assumed.multiple_of_16 = assumed.multiple_of_16 && hinders_vectors(kernel, symbol.id);
    assumed.fits_32_bits &= indices_are_small;
    // A reduced axis has to stay one, or what varies along it would no longer.
    assumed.equal_to_1 &= !kernel.points(true).mentions(AtomKind::Symbol, symbol.id);
    const Expr own = Expr::symbol(static_cast<int>(result.parameters.size()), symbol.range, symbol.hint);
    renamed.push_back(assumed.equal_to_1 ? 1 : assumed.multiple_of_16 ? floor_div(own, kMultiple) * kMultiple : own);
    result.parameters.push_back({Parameter::Kind::Size, DType::Int64, false, assumed});
    result.arguments.push_back({-1, Expr::symbol(symbol.id, symbol.range, symbol.hint)});
  }
  const auto rename = [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind != AtomKind::Symbol) return std::nullopt;
    return renamed[std::ranges::find(symbols, atom.id, &Atom::id) - symbols.begin()];
  };
  std::vector<Axis> axes = kernel.axes;
  for (Axis& axis : axes) axis.extent = axis.extent.substitute(rename);
  KernelBuilder builder(kernel.device, std::move(axes));
  builder.append(kernel, rename);
  result.kernel = std::move(builder).finish();
}

// Each of a draw's sizes becomes a parameter of its own, so that draws at different places share a kernel.
void Specialiser::add_draws(Specialised& result) const {
  const std::size_t first = result.parameters.size();
  const auto pass = [&](const Expr& size, Assumptions assumed = {}) {
    std::size_t k = first;
    while (k < result.parameters.size() &&
           (result.arguments[k].value != size || result.parameters[k].assumed != assumed))
      ++k;
    if (k == result.parameters.size()) {
      result.parameters.push_back({Parameter::Kind::Size, DType::Int64, false, assumed});
      result.arguments.push_back({-1, size});
    }
    return Expr::symbol(static_cast<int>(k), {}, 0);
  };
  for (Instr& instr : result.kernel.body) {
    if (!instr.draw) continue;
    Draw draw = *instr.draw;
    for (Expr* size : {&draw.seed, &draw.offset, &draw.captured, &draw.skipped}) *size = pass(*size);
    if (!draw.threads.is_constant()) draw.threads = pass(draw.threads);
    if (!draw.extent.is_constant()) draw.extent = pass(draw.extent, {.fits_32_bits = true});
    if (!draw.count.is_constant()) {
      const bool is_widest = known_of(draw.count).multiple_of_16;
      const Expr count = pass(draw.count, {.multiple_of_16 = is_widest});
      draw.count = is_widest ? 0 : count;
    }
    instr.draw = std::make_shared<const Draw>(std::move(draw));
  }
}

Specialised Specialiser::operator()(Kernel kernel) const {
  arrange_axes(kernel);
  return keeping_axes(std::move(kernel));
}

Specialised Specialiser::keeping_axes(Kernel kernel) const {
  Specialised result{std::move(kernel), {}, {}};
  add_pointers(result);
  const std::optional<Expr> reach = result.kernel.device == Device::Cuda ? small_reach(result.kernel) : std::nullopt;
  add_sizes(result, reach.has_value());
  add_draws(result);
  if (reach) {
    result.parameters.push_back({Parameter::Kind::Reach, DType::Int64, false, {.fits_32_bits = true}});
    result.arguments.push_back({-1, *reach});
  }
  return result;
}

}  // namespace flyback
