#include "runtime/kernel_guard.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <optional>
#include <set>
#include <utility>

#include "plan/integer.h"
#include "runtime/dtype_names.h"
#include "support/error.h"

namespace flyback {
namespace {

using Kind = Binding::Kind;

constexpr Interval kAnyValue;
constexpr Interval kNotNegative{0, kAnyValue.high};
constexpr Interval k32Bits{std::numeric_limits<std::int32_t>::min(), std::numeric_limits<std::int32_t>::max()};
constexpr Interval kMapStrides{0, (std::int64_t{1} << 40) - 1};

const Atom* as_symbol(const Expr& size) {
  const Atom* atom = size.as_atom();
  return atom != nullptr && atom->kind == AtomKind::Symbol ? atom : nullptr;
}

std::set<int> symbols_in(const Expr& size) {
  std::set<int> symbols;
  size.for_each_atom([&](const Atom& atom) {
    if (atom.is_leaf()) symbols.insert(atom.id);
  });
  return symbols;
}

bool has_no_elements(const TensorInfo& tensor) { return std::ranges::find(tensor.sizes, 0) != tensor.sizes.end(); }

// Whether any element's address depends on the stride.
bool stride_counts(const TensorInfo& tensor, std::size_t dim) {
  return tensor.sizes[dim] != 1 && !has_no_elements(tensor);
}

// The values that an integer argument keeps when it is packed.
Interval range_of(DType dtype) {
  if (dtype == DType::Bool) return {0, 1};
  if (dtype == DType::UInt64) return kNotNegative;
  if (bytes_of(dtype) == 8) return kAnyValue;
  const std::int64_t count = std::int64_t{1} << (8 * bytes_of(dtype));
  const bool is_unsigned = dtype == DType::UInt8 || dtype == DType::UInt16 || dtype == DType::UInt32;
  return is_unsigned ? Interval{0, count - 1} : Interval{-count / 2, count / 2 - 1};
}

std::string describe(Interval range) {
  if (range.low == range.high) return concat(range.low);
  if (range.high == kAnyValue.high) return concat("at least ", range.low);
  if (range.low == kAnyValue.low) return concat("at most ", range.high);
  return concat("from ", range.low, " to ", range.high);
}

const char* describe(Kind kind) {
  if (kind == Kind::Tensor) return "a plain tensor";
  if (kind == Kind::Integer) return "a 64-bit integer";
  return kind == Kind::Real ? "a float" : "something else";
}

const char* describe(Device device) {
  if (device == Device::Cuda) return "on the GPU";
  return device == Device::Cpu ? "on the CPU" : "on another device";
}

}  // namespace

// What the plan asks.

KernelGuard::KernelGuard(const Plan& plan) : plan_(&plan) {
  if (!plan.declared) throw InternalError("a kernel's plan must be declared");
  if (plan.symbol_count > kMostSymbols) {
    throw InputError(concat("a kernel may have ", kMostSymbols, " sizes and strides, but has ", plan.symbol_count));
  }
  std::vector<bool> defined(plan.symbol_count);
  if (plan.multiprocessors_symbol >= 0) defined.at(plan.multiprocessors_symbol) = true;
  add_inputs();
  add_sizes(defined);
  add_strides(defined);
  for (const auto& [margin, text] : plan.declared->conditions) limits_.add_condition(margin, text);
  for (const Step& step : plan.steps) {
    if (const auto* allocate = std::get_if<Allocate>(&step)) add_allocation(plan.buffers.at(allocate->buffer));
    if (const auto* launch = std::get_if<Launch>(&step)) add_launch(*launch);
  }
  const auto require_defined = [&](const Expr& size) {
    for (const int symbol : symbols_in(size)) {
      FLYBACK_ASSERT(defined.at(symbol), "no input of the kernel gives s", symbol, " a value");
    }
  };
  for (const Equality& size : sizes_) require_defined(size.expected.size());
  for (const Equality& stride : strides_) require_defined(stride.expected.size());
  for (const Limit& limit : limits_.all()) require_defined(limit.subject);
  find_own_limits();
}

void KernelGuard::add_inputs() {
  for (const Binding& binding : plan_->inputs) {
    Input& input = inputs_.emplace_back();
    input.kind = binding.kind;
    if (binding.kind != Kind::Tensor) continue;
    const Buffer& buffer = plan_->buffers.at(binding.buffer);
    input.dtype = buffer.dtype;
    input.device = buffer.device;
    input.alignment = std::max(bytes_of(buffer.dtype), 1);
    input.rank = buffer.layout.sizes.size();
  }
}

void KernelGuard::add_sizes(std::vector<bool>& defined) {
  const auto add = [&](const Expr& size, Place place) {
    const Atom* symbol = as_symbol(size);
    if (symbol != nullptr && !defined.at(symbol->id)) {
      defined[symbol->id] = true;
      sources_.push_back({place, symbol->id, symbol->range});
    } else {
      sizes_.push_back({place, Formula(size)});
    }
  };
  for (std::uint32_t input = 0; input < inputs_.size(); ++input) {
    const Binding& binding = plan_->inputs[input];
    if (binding.kind == Kind::Integer || binding.kind == Kind::Real) add(binding.integer, {input, 0});
    for (std::uint32_t dim = 0; dim < inputs_[input].rank; ++dim) {
      add(plan_->buffers[binding.buffer].layout.sizes[dim], {input, dim});
    }
  }
}

void KernelGuard::add_strides(std::vector<bool>& defined) {
  for (std::uint32_t input = 0; input < inputs_.size(); ++input) {
    for (std::uint32_t dim = 0; dim < inputs_[input].rank; ++dim) {
      const Expr& stride = plan_->buffers[plan_->inputs[input].buffer].layout.strides.at(dim);
      strides_.push_back({{input, dim}, Formula(stride)});
      const Atom* symbol = as_symbol(stride);
      if (symbol == nullptr) continue;
      if (!defined.at(symbol->id)) stride_symbols_.push_back({symbol->id, symbol->range, {}, {}});
      defined[symbol->id] = true;
      const auto free = std::ranges::find(stride_symbols_, symbol->id, &StrideSymbol::symbol);
      if (free != stride_symbols_.end()) free->places.push_back({input, dim});
    }
  }
}

void KernelGuard::add_allocation(const Buffer& buffer) {
  for (const Expr& size : buffer.layout.sizes)
    limits_.add_range(size, kNotNegative, "outputs whose sizes are not negative");
  const std::string text = "outputs and scratch memory of under 2^63 bytes";
  for (const Expr& stride : buffer.layout.strides) limits_.add_range(stride, kNotNegative, text);
  limits_.add_range(product(buffer.layout.sizes) * bytes_of(buffer.dtype), kNotNegative, text);
  limits_.add_range(span_of(buffer.layout) * bytes_of(buffer.dtype), kAnyValue, text);
}

void KernelGuard::add_launch(const Launch& launch) {
  const Specialisation& parameters = plan_->kernels.at(launch.kernel).parameters;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    add_argument(parameters[index], launch.arguments.at(index));
  }
  const std::array<Expr, 3> grid{launch.work, launch.grid_y, launch.grid_z};
  for (std::size_t axis = 0; axis < grid.size(); ++axis) {
    limits_.add_range(grid[axis], {kAnyValue.low, kLargestGrid[axis]},
                      concat("a grid of at most ", kLargestGrid[axis], " blocks along ", "xyz"[axis]));
  }
  for (const TensorMap& map : launch.maps) {
    for (const Expr& size : map.sizes)
      limits_.add_range(size, {1, k32Bits.high}, "descriptors with sizes from 1 to 2^31 - 1");
    for (const Expr& stride : map.byte_strides) {
      limits_.add_multiple_of_16(stride, "descriptors whose strides are multiples of 16 bytes");
      limits_.add_range(stride, kMapStrides, "descriptors whose strides are from 0 to 2^40 - 1 bytes");
    }
  }
}

void KernelGuard::add_argument(const Parameter& parameter, const LaunchArgument& argument) {
  const Assumptions assumed = parameter.assumed;
  if (parameter.takes_buffer()) {
    const bool is_map = parameter.kind == Parameter::Kind::Map;
    const Expr offset = argument.value * bytes_of(parameter.dtype);
    limits_.add_range(offset, kAnyValue, "offsets that fit in 64 bits");
    if (is_map) limits_.add_multiple_of_16(offset, "descriptors whose bases are aligned to 16 bytes");
    for (std::size_t input = 0; input < inputs_.size(); ++input) {
      if (plan_->inputs[input].buffer != argument.buffer) continue;
      if (assumed.multiple_of_16 || is_map) inputs_[input].alignment = 16;
      inputs_[input].is_mapped |= is_map;
    }
    return;
  }
  if (assumed.equal_to_1) limits_.add_range(argument.value, {1, 1}, "an argument to be 1");
  if (assumed.multiple_of_16) limits_.add_multiple_of_16(argument.value, "an argument to be a multiple of 16");
  if (assumed.fits_32_bits) limits_.add_range(argument.value, k32Bits, "an argument to fit in 32 bits");
  const DType dtype = parameter.kind == Parameter::Kind::Size ? parameter.dtype : DType::Int64;
  limits_.add_range(argument.value, range_of(dtype), concat("an argument to fit in ", long_name(dtype)));
}

void KernelGuard::find_own_limits() {
  for (const Limit& limit : limits_.all()) {
    const std::set<int> symbols = symbols_in(limit.subject);
    if (symbols.size() != 1) continue;
    const auto stride = std::ranges::find(stride_symbols_, *symbols.begin(), &StrideSymbol::symbol);
    if (stride != stride_symbols_.end()) stride->own_limits.push_back(limit);
  }
}

// Whether a call gives it.

inline KernelGuard::Verdict KernelGuard::check_types(Arguments arguments) const {
  if (arguments.size() != inputs_.size()) return {Stage::Count};
  // Dtypes come last, so that a reason about anything else is not lost among the variants for other dtypes.
  Verdict verdict;
  for (std::uint32_t index = 0; index < arguments.size(); ++index) {
    const Input& input = inputs_[index];
    const KernelArgument& argument = arguments[index];
    if (argument.kind != input.kind && (argument.kind != Kind::Integer || input.kind != Kind::Real)) {
      return {Stage::Kind, index};
    }
    if (input.kind != Kind::Tensor) continue;
    if (argument.tensor.sizes.size() != input.rank) return {Stage::Rank, index};
    if (argument.tensor.device != input.device) return {Stage::Device, index};
    if (argument.tensor.dtype != input.dtype && verdict.passed()) verdict = {Stage::DType, index};
  }
  return verdict;
}

inline std::int64_t KernelGuard::value_at(Place place, Arguments arguments) const {
  const KernelArgument& argument = arguments[place.input];
  if (argument.kind == Kind::Tensor) return argument.tensor.sizes[place.dim];
  if (argument.kind == inputs_[place.input].kind) return argument.integer;
  return std::bit_cast<std::int64_t>(static_cast<double>(argument.integer));
}

// A stride that no address depends on keeps its value if the variant takes that. Otherwise one that the variant does
// take stands in, in every check and in the launch.
inline void KernelGuard::bind(const StrideSymbol& stride, Arguments arguments, Symbols& symbols) const {
  std::int64_t& value = symbols[stride.symbol];
  std::int64_t given = 0;
  for (const auto [input, dim] : stride.places) {
    given = arguments[input].tensor.strides[dim];
    // One that is out of range then differs from what is expected.
    value = std::max(std::min(given, stride.range.high), stride.range.low);
    if (stride_counts(arguments[input].tensor, dim)) return;
  }
  const std::int64_t fallback = value;
  const std::int64_t rounded_up = integer::wrapping_add(given, 15) & ~std::int64_t{15};
  for (const std::int64_t candidate : {given, rounded_up, std::int64_t{1}, std::int64_t{16}}) {
    value = candidate;
    const auto holds = [&](const Limit& limit) { return limit.holds(symbols); };
    if (contains(stride.range, value) && std::ranges::all_of(stride.own_limits, holds)) return;
  }
  value = fallback;
}

KernelGuard::Verdict KernelGuard::check(Arguments arguments, int multiprocessors, Symbols& symbols) const {
  if (const Verdict verdict = check_types(arguments); !verdict.passed()) return verdict;
  const auto failure = [](Stage stage, const auto& checks, const auto& check) {
    return Verdict{stage, static_cast<std::uint32_t>(&check - checks.data())};
  };
  std::fill_n(symbols.begin(), plan_->symbol_count, 0);
  if (plan_->multiprocessors_symbol >= 0) symbols[plan_->multiprocessors_symbol] = multiprocessors;
  for (const Source& source : sources_) {
    symbols[source.symbol] = value_at(source.place, arguments);
    if (!contains(source.range, symbols[source.symbol])) return failure(Stage::Range, sources_, source);
  }
  for (const StrideSymbol& stride : stride_symbols_) bind(stride, arguments, symbols);
  for (const Equality& size : sizes_) {
    if (!size.expected.equals(symbols, value_at(size.place, arguments))) return failure(Stage::Size, sizes_, size);
  }
  for (const Equality& stride : strides_) {
    const TensorInfo& tensor = arguments[stride.place.input].tensor;
    const std::size_t dim = stride.place.dim;
    if (!stride.expected.equals(symbols, tensor.strides[dim]) && stride_counts(tensor, dim)) {
      return failure(Stage::Stride, strides_, stride);
    }
  }
  for (const Limit& limit : limits_.all()) {
    if (!limit.holds(symbols)) return failure(Stage::Limit, limits_.all(), limit);
  }
  for (std::uint32_t index = 0; index < arguments.size(); ++index) {
    const Input& input = inputs_[index];
    if (input.kind != Kind::Tensor) continue;
    const TensorInfo& tensor = arguments[index].tensor;
    const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
    const bool is_unfit = address == 0 || (address & (input.alignment - 1)) != 0;
    if (is_unfit && (input.is_mapped || !has_no_elements(tensor))) return {Stage::Address, index};
  }
  return {};
}

// Why not.

std::string KernelGuard::name_of(std::size_t input) const {
  return input < plan_->input_names.size() ? concat("'", plan_->input_names[input], "'") : concat("input ", input);
}

std::string KernelGuard::name_of(Place place, const char* what) const {
  if (inputs_[place.input].kind != Kind::Tensor) return name_of(place.input);
  return concat(what, " ", place.dim, " of ", name_of(place.input));
}

std::string KernelGuard::values_in(const Expr& size, const Symbols& symbols) const {
  std::vector<std::string> values;
  for (const int symbol : symbols_in(size)) {
    const auto source = std::ranges::find(sources_, symbol, &Source::symbol);
    const auto stride = std::ranges::find(stride_symbols_, symbol, &StrideSymbol::symbol);
    std::string name = "the number of multiprocessors";
    if (source != sources_.end()) name = name_of(source->place, "size");
    if (stride != stride_symbols_.end()) name = name_of(stride->places.front(), "stride");
    values.push_back(concat(name, " is ", symbols[symbol]));
  }
  return join(values);
}

KernelGuard::Reason KernelGuard::explain(Verdict verdict, Arguments arguments, const Symbols& symbols) const {
  const std::size_t index = verdict.index;
  const auto to_be = [](const std::string& subject, const auto& wanted, const auto& found) {
    return Reason{subject + " to be ", concat(wanted), concat("it is ", found)};
  };
  const auto expected = [&](const Equality& equality) {
    const std::optional<std::int64_t> value = equality.expected.size().evaluate_exactly(symbols);
    return value ? concat(*value) : "beyond 64 bits";
  };
  switch (verdict.stage) {
    case Stage::Count:
      return {"", concat(inputs_.size(), inputs_.size() == 1 ? " argument" : " arguments"),
              concat("got ", arguments.size())};
    case Stage::Kind: return to_be(name_of(index), describe(inputs_[index].kind), describe(arguments[index].kind));
    case Stage::Rank:
      return to_be(name_of(index), concat(inputs_[index].rank, "-D"),
                   concat(arguments[index].tensor.sizes.size(), "-D"));
    case Stage::Device:
      return to_be(name_of(index), describe(inputs_[index].device), describe(arguments[index].tensor.device));
    case Stage::DType:
      return to_be(name_of(index), long_name(inputs_[index].dtype), long_name(arguments[index].tensor.dtype));
    case Stage::Range: {
      const auto& [place, symbol, range] = sources_[index];
      return to_be(name_of(place, "size"), describe(range), symbols[symbol]);
    }
    case Stage::Size: {
      const Place place = sizes_[index].place;
      return to_be(name_of(place, "size"), expected(sizes_[index]), value_at(place, arguments));
    }
    case Stage::Stride: {
      const Place place = strides_[index].place;
      return to_be(name_of(place, "stride"), expected(strides_[index]),
                   arguments[place.input].tensor.strides[place.dim]);
    }
    case Stage::Limit: {
      const Limit& limit = limits_.all()[index];
      const char* overflow = limit.subject.evaluate_exactly(symbols) ? "" : ", which takes a size beyond 64 bits";
      return {"", limit.text, values_in(limit.subject, symbols) + overflow};
    }
    case Stage::Address: {
      const auto address = reinterpret_cast<std::uintptr_t>(arguments[index].tensor.data);
      if (address == 0) return {name_of(index), " to have memory", "it is a stand-in, or its storage was freed"};
      const std::uintptr_t alignment = inputs_[index].alignment;
      return to_be(name_of(index), concat("aligned to ", alignment, " bytes"),
                   concat(address % alignment, " bytes off"));
    }
    case Stage::Passed: break;
  }
  return {};
}

}  // namespace flyback
