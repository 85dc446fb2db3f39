#include "runtime/intake.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

template <class Sizes>
std::string describe(DType dtype, const Sizes& sizes, Device device) {
  return concat(dtype, "[", join(sizes), "] on ", device == Device::Other ? "another device" : to_string(device));
}

std::string describe(const TensorInfo& tensor) { return describe(tensor.dtype, tensor.sizes, tensor.device); }

std::string describe(Interval range) {
  if (range.high == Interval().high) return concat("at least ", range.low);
  if (range.low == Interval().low) return concat("at most ", range.high);
  return concat("between ", range.low, " and ", range.high);
}

// Whether `strides` keep apart all the elements that `tensor` does.
bool separates(Dims strides, const TensorInfo& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> dims;
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    const bool both_broadcast = strides[dim] == 0 && tensor.strides[dim] == 0;
    if (tensor.sizes[dim] > 1 && !both_broadcast) dims.emplace_back(strides[dim], tensor.sizes[dim]);
  }
  std::ranges::sort(dims);
  std::int64_t span = 1;
  for (const auto& [stride, size] : dims) {
    if (stride < span) return false;
    span += stride * (size - 1);
  }
  return true;
}

}  // namespace

Intake::Intake(const Plan& plan, const HostCall* call, std::span<const BufferDemands> demands, SizeTable& table)
    : plan_(plan), call_(call), stage_(table.begin_stage()) {
  const std::vector<Binding>& bindings = call != nullptr ? call->results : plan.inputs;
  if (call == nullptr && plan.multiprocessors_symbol >= 0) table.define(plan.multiprocessors_symbol);
  find_symbols(bindings, table);
  for (const Binding& binding : bindings) {
    Entry& entry = entries_.emplace_back();
    entry.kind = binding.kind;
    entry.buffer = binding.buffer;
    if (binding.kind == Binding::Kind::Integer) entry.integer = table.add(binding.integer);
    if (binding.kind != Binding::Kind::Tensor) continue;
    const Buffer& buffer = plan.buffers.at(binding.buffer);
    entry.dtype = buffer.dtype;
    entry.device = buffer.device;
    entry.layout = table.add(buffer.layout);
    entry.demands = demands[binding.buffer];
  }
}

void Intake::find_symbols(std::span<const Binding> bindings, SizeTable& table) {
  using From = SymbolSource::From;
  const auto offer = [&](const Expr& size, std::size_t entry, From from, std::size_t dim) {
    const Atom* atom = size.as_atom();
    if (atom == nullptr || atom->kind != AtomKind::Symbol || table.is_defined(atom->id)) return;
    table.define(atom->id);
    sources_.push_back({atom->id, atom->range, entry, from, dim});
  };
  // Strides come last: a tensor with other strides can still be served, so they are the least sure source.
  for (const From from : {From::Size, From::Stride}) {
    for (std::size_t entry = 0; entry < bindings.size(); ++entry) {
      const Binding& binding = bindings[entry];
      if (binding.kind == Binding::Kind::Integer || binding.kind == Binding::Kind::Real) {
        offer(binding.integer, entry, From::Integer, 0);
      }
      if (binding.kind != Binding::Kind::Tensor) continue;
      const Layout& layout = plan_.buffers.at(binding.buffer).layout;
      const std::vector<Expr>& dims = from == From::Size ? layout.sizes : layout.strides;
      for (std::size_t dim = 0; dim < dims.size(); ++dim) offer(dims[dim], entry, from, dim);
    }
  }
}

void Intake::read(Host& host, std::span<const HostValue> values, std::span<Reading> readings, SizeValues& sizes) const {
  for (std::size_t index = 0; index < entries_.size(); ++index) read_value(host, index, values[index], readings[index]);
  for (const SymbolSource& source : sources_) bind_symbol(source, readings[source.entry], sizes);
  sizes.evaluate(stage_);
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.kind == Binding::Kind::Tensor) {
      check_tensor(index, readings[index], sizes);
    } else if (entry.kind == Binding::Kind::Integer && readings[index].integer != sizes[entry.integer]) {
      reject(index, concat(sizes[entry.integer]), concat(readings[index].integer));
    }
  }
}

Facts Intake::facts(std::span<const Reading> readings, const SizeValues& sizes) const {
  Facts facts;
  facts.symbols.resize(plan_.symbol_count);
  for (const SymbolSource& source : sources_) facts.symbols[source.symbol] = Assumptions::of(sizes[source.symbol]);
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Reading& reading = readings[index];
    facts.aligned_inputs.push_back(entries_[index].kind != Binding::Kind::Tensor || reading.needs_copy ||
                                   is_aligned(reading.tensor.data));
  }
  return facts;
}

void Intake::read_value(Host& host, std::size_t index, HostValue value, Reading& reading) const {
  const Entry& entry = entries_[index];
  const auto found = [&] { return value != nullptr ? host.type_name(value) : "None"; };
  if (entry.kind == Binding::Kind::Tensor) {
    TensorInfo& tensor = reading.tensor;
    if (value == nullptr || !host.read_tensor(value, tensor)) {
      reject(index, "a plain tensor, " + expected_tensor(index), found());
    }
    // Some of PyTorch's ops, attention among them, keep a scalar on another device than they say when traced.
    const bool device_matters = entry.demands.accessed || entry.layout.rank > 0;
    // A tensor of a plain type is traced as Other if PyTorch has put off negating it.
    const bool dtype_matters = entry.dtype != DType::Other;
    if ((dtype_matters && tensor.dtype != entry.dtype) || (device_matters && tensor.device != entry.device) ||
        tensor.sizes.size() != entry.layout.rank) {
      reject(index, expected_tensor(index), describe(tensor));
    }
  } else if (entry.kind == Binding::Kind::Integer) {
    const std::optional<std::int64_t> integer = value != nullptr ? host.read_integer(value) : std::nullopt;
    if (!integer) reject(index, "a 64-bit integer", found());
    reading.integer = *integer;
  } else if (entry.kind == Binding::Kind::Real) {
    const std::optional<double> real = value != nullptr ? host.read_real(value) : std::nullopt;
    if (!real) reject(index, "a float", found());
    reading.integer = std::bit_cast<std::int64_t>(*real);
  }
}

void Intake::bind_symbol(const SymbolSource& source, const Reading& reading, SizeValues& sizes) const {
  using From = SymbolSource::From;
  std::int64_t value = reading.integer;
  if (source.from == From::Size) value = reading.tensor.sizes[source.dim];
  if (source.from == From::Stride) {
    // A stride out of range makes the tensor one with other strides.
    value = std::clamp(reading.tensor.strides[source.dim], source.range.low, source.range.high);
  }
  // The plan was simplified with the range, so outside it the results could be wrong.
  if (value < source.range.low || value > source.range.high) {
    const std::string what = source.from == From::Size ? concat("size ", source.dim) : "the value";
    reject(source.entry, concat(what, " to be ", describe(source.range)), concat(value));
  }
  sizes.set_symbol(source.symbol, value);
}

void Intake::check_tensor(std::size_t index, Reading& reading, const SizeValues& sizes) const {
  const Entry& entry = entries_[index];
  const TensorInfo& tensor = reading.tensor;
  const Dims expected_sizes = sizes.sizes(entry.layout);
  const Dims expected_strides = sizes.strides(entry.layout);
  bool is_empty = false;
  bool strides_differ = false;
  for (std::size_t dim = 0; dim < expected_sizes.size(); ++dim) {
    const std::int64_t size = tensor.sizes[dim];
    if (size != expected_sizes[dim])
      reject(index, describe(entry.dtype, expected_sizes, entry.device), describe(tensor));
    is_empty |= size == 0;
    strides_differ |= size != 1 && tensor.strides[dim] != expected_strides[dim];
  }
  const bool is_addressed = !is_empty && entry.device != Device::Other;
  if (is_addressed && tensor.data == nullptr) {
    reject(index, "a tensor with memory", describe(tensor) + " with none: it is a stand-in, or its storage was freed");
  }
  // Where tracing has a fallback's strides wrong, those that it really gives are eager's.
  const bool keeps_strides = call_ != nullptr && !call_->is_library && entry.demands.only_returned;
  reading.needs_copy = is_addressed && strides_differ && !keeps_strides;
  if (reading.needs_copy && call_ == nullptr) check_copy_is_faithful(index, tensor, expected_strides);
}

void Intake::check_copy_is_faithful(std::size_t index, const TensorInfo& tensor, Dims strides) const {
  const bool is_written = entries_[index].demands.written;
  if (!is_written && separates(strides, tensor)) return;
  reject(index, concat("strides [", join(strides), "]"),
         concat("[", join(tensor.strides), "], and a copy cannot stand in because ",
                is_written ? "the graph writes to this input" : "the expected strides overlap"));
}

std::string Intake::expected_tensor(std::size_t index) const {
  const Buffer& buffer = plan_.buffers[entries_[index].buffer];
  return describe(buffer.dtype, buffer.layout.sizes, buffer.device);
}

void Intake::reject(std::size_t index, const std::string& expected, const std::string& found) const {
  const std::string subject = call_ != nullptr                   ? concat("result ", index, " of ", call_->op)
                              : index < plan_.input_names.size() ? concat("input '", plan_.input_names[index], "'")
                                                                 : concat("input ", index);
  throw InputError(concat(subject, ": expected ", expected, ", but got ", found));
}

}  // namespace flyback
