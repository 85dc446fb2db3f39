#include "ops/site.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace flyback {
namespace {

std::optional<Scalar> scalar_of(const Argument& argument) {
  if (const auto* flag = std::get_if<bool>(&argument.value)) return std::int64_t{*flag};
  if (const auto* integer = std::get_if<std::int64_t>(&argument.value)) return *integer;
  if (const auto* real = std::get_if<double>(&argument.value)) return *real;
  const auto* size = std::get_if<Expr>(&argument.value);
  if (size != nullptr && size->is_constant()) return size->constant();
  return std::nullopt;
}

double as_double(Scalar value) {
  return std::visit([](auto x) { return static_cast<double>(x); }, value);
}

bool fits(Scalar value, DType dtype) {
  if (dtype == DType::Bool) return true;
  const double x = as_double(value);
  if (is_float(dtype)) return !std::isfinite(x) || std::isfinite(as_double(convert(value, dtype)));
  if (std::holds_alternative<std::int64_t>(value)) return convert(value, dtype) == value;
  return std::abs(x) < 0x1p63 && as_double(convert(value, dtype)) == std::trunc(x);
}

std::int64_t static_integer(const Expr& size) {
  require(size.is_constant(), "an argument that must be a constant is symbolic");
  return size.constant();
}

int category(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

DType promote_types(DType a, DType b) {
  if (a > b) std::swap(a, b);
  if (a == DType::UInt8 && b == DType::Int8) return DType::Int16;
  if (a == DType::Float16 && b == DType::BFloat16) return DType::Float32;
  return b;
}

}  // namespace

int wrap_dim(std::int64_t dim, int rank) {
  rank = std::max(rank, 1);
  require(dim >= -rank && dim < rank, "a dim is out of range");
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

Expr wrap_position(const Expr& position, const Expr& extent) {
  if (proves_le(0, position)) return position;
  require(proves_lt(position, 0), "the sign of a position is not known");
  return position + extent;
}

const AtenValue& Site::result(std::size_t k) const {
  require(k < node_.results.size(), "it has fewer results than expected");
  return tensors_[node_.results[k]];
}

Device Site::device() const {
  for (int value : node_.results) {
    if (tensors_[value].kind == AtenValue::Kind::Tensor) return tensors_[value].device;
  }
  decline("it gives no tensor");
}

const Argument& Site::argument(Key key) const {
  static const Argument kNone;
  const std::vector<NamedArgument>& all = node_.arguments;
  if (key.position >= 0) return key.position < std::ssize(all) ? all[key.position].argument : kNone;
  const auto found = std::ranges::find(all, key.name, &NamedArgument::name);
  return found == all.end() ? kNone : found->argument;
}

bool Site::has(Key key) const {
  const Argument& found = argument(key);
  if (std::holds_alternative<ValueRef>(found.value)) return meta(key).kind != AtenValue::Kind::None;
  return !std::holds_alternative<std::monostate>(found.value);
}

bool Site::is_tensor(Key key) const {
  return std::holds_alternative<ValueRef>(argument(key).value) && meta(key).kind == AtenValue::Kind::Tensor;
}

bool Site::is_number(Key key) const { return scalar_of(argument(key)).has_value(); }

int Site::value_of(Key key) const {
  const auto* ref = std::get_if<ValueRef>(&argument(key).value);
  require(ref != nullptr, "an argument is not a tensor");
  return ref->value;
}

Value Site::tensor_of(const Argument& argument) const {
  const auto* ref = std::get_if<ValueRef>(&argument.value);
  require(ref != nullptr && tensors_[ref->value].kind == AtenValue::Kind::Tensor, "an argument is not a tensor");
  const AtenValue& value = tensors_[ref->value];
  require(value.device == device() || (value.device == Device::Cpu && value.layout.sizes.empty()), "it mixes devices");
  return {builder(), builder().on_device(tensors_.read(ref->value), device())};
}

const Argument::List& Site::list(Key key) const {
  const auto* items = std::get_if<Argument::List>(&argument(key).value);
  require(items != nullptr, "an argument is not a list");
  return *items;
}

Values Site::tensor_list(Key key) const {
  Values values;
  for (const Argument& item : list(key)) values.push_back(tensor_of(item));
  return values;
}

double Site::number(Key key) const {
  const std::optional<Scalar> value = scalar_of(argument(key));
  require(value.has_value(), "an argument is not a constant real number");
  return as_double(*value);
}

Expr Site::size_of(const Argument& argument) const {
  if (const auto* size = std::get_if<Expr>(&argument.value)) return *size;
  const auto* ref = std::get_if<ValueRef>(&argument.value);
  if (ref != nullptr && tensors_[ref->value].kind == AtenValue::Kind::Integer) return tensors_[ref->value].integer;
  const std::optional<Scalar> value = scalar_of(argument);
  require(value && std::holds_alternative<std::int64_t>(*value), "an argument is not an integer or a real number");
  return std::get<std::int64_t>(*value);
}

Expr Site::size(Key key) const { return size_of(argument(key)); }

std::int64_t Site::integer(Key key) const { return static_integer(size(key)); }

Shape Site::sizes(Key key) const {
  if (!has(key)) return {};
  if (!std::holds_alternative<Argument::List>(argument(key).value)) return {size(key)};
  Shape items;
  for (const Argument& item : list(key)) items.push_back(size_of(item));
  return items;
}

std::vector<std::int64_t> Site::integers(Key key) const {
  std::vector<std::int64_t> items;
  for (const Expr& item : sizes(key)) items.push_back(static_integer(item));
  return items;
}

Dims Site::dims(Key key, int rank) const {
  const std::vector<std::int64_t> given = integers(key);
  if (given.empty() || rank == 0) return dim_range(0, rank);
  Dims wrapped;
  for (std::int64_t dim : given) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  require(std::ranges::adjacent_find(wrapped) == wrapped.end(), "a dim is repeated");
  return wrapped;
}

std::string_view Site::text(Key key) const {
  if (!has(key)) return {};
  const auto* found = std::get_if<std::string>(&argument(key).value);
  require(found != nullptr, "an argument is not a string");
  return *found;
}

Value Site::operand(Key key, DType dtype) const {
  if (is_tensor(key)) return promote(tensor(key), dtype);
  if (const std::optional<Scalar> value = scalar_of(argument(key))) return constant(*value, dtype);
  return cast(index(size(key)), dtype);
}

Value Site::rounded(Key key, DType dtype) const {
  return is_tensor(key) ? cast(tensor(key), dtype) : operand(key, dtype);
}

Value Site::checked(Key key, DType dtype) const {
  const std::optional<Scalar> value = scalar_of(argument(key));
  if (value && !fits(*value, dtype)) decline("a scalar does not fit ", dtype);
  return operand(key, dtype);
}

Value Site::math(Key key) const { return widen(operand(key, is_tensor(key) ? dtype() : math_type(dtype()))); }

DType Site::common_type(Key a, Key b) const {
  // A lower rank counts only if it is of a higher category.
  enum Rank { kScalar, kZeroDim, kWithDims };
  auto describe = [&](Key key) -> std::pair<Rank, DType> {
    if (is_tensor(key)) return {meta(key).layout.sizes.empty() ? kZeroDim : kWithDims, meta(key).dtype};
    if (std::holds_alternative<bool>(argument(key).value)) return {kScalar, DType::Bool};
    if (!std::holds_alternative<double>(argument(key).value)) return {kScalar, DType::Int64};
    return {kScalar, tensors_.aten().default_dtype};
  };
  auto high = describe(a);
  auto low = describe(b);
  if (high.first < low.first) std::swap(high, low);
  if (high.first == low.first) return promote_types(high.second, low.second);
  return category(low.second) > category(high.second) ? low.second : high.second;
}

Value Site::constant(Scalar value, DType dtype, const Shape& sizes) const {
  return {builder(), builder().constant(value, dtype, device(), sizes)};
}

Value Site::zeros(std::size_t k) const {
  if (result(k).kind != AtenValue::Kind::Tensor) return {};
  return constant(std::int64_t{0}, result(k).dtype, shape(k));
}

Value Site::index(const Expr& value, const Shape& sizes) const {
  return {builder(), builder().index(value, device(), sizes)};
}

}  // namespace flyback
