// One ATen node as its lowering sees it. An accessor declines when an argument is not of the kind it reads.
#pragma once

#include <string_view>
#include <vector>

#include "ops/tensors.h"
#include "ops/value.h"

namespace flyback {

// An argument's position, or its name in the schema.
struct Key {
  Key(int position) : position(position) {}  // NOLINT(google-explicit-constructor)
  Key(const char* name) : name(name) {}      // NOLINT(google-explicit-constructor)

  int position = -1;
  std::string_view name;
};

// A dim that may count from the end. A 0-d tensor has one dim for this purpose.
int wrap_dim(std::int64_t dim, int rank);

// A position that may count from the end of `extent`. It is not clamped.
Expr wrap_position(const Expr& position, const Expr& extent);

class Site {
 public:
  Site(Tensors& tensors, const AtenNode& node) : tensors_(tensors), node_(node) {}

  [[nodiscard]] Tensors& tensors() const { return tensors_; }
  [[nodiscard]] GraphBuilder& builder() const { return tensors_.builder(); }
  [[nodiscard]] const AtenNode& node() const { return node_; }

  // What PyTorch says of the results.
  [[nodiscard]] const AtenValue& result(std::size_t k = 0) const;
  [[nodiscard]] const Shape& shape(std::size_t k = 0) const { return result(k).layout.sizes; }
  [[nodiscard]] DType dtype() const { return result().dtype; }
  [[nodiscard]] Device device() const;
  [[nodiscard]] bool on_gpu() const { return device() == Device::Cuda; }

  [[nodiscard]] const Argument& argument(Key key) const;  // None if there is no such argument
  [[nodiscard]] bool has(Key key) const;
  [[nodiscard]] bool is_tensor(Key key) const;
  [[nodiscard]] bool is_number(Key key) const;  // known at compile time
  [[nodiscard]] bool equals(Key key, double value) const { return is_number(key) && number(key) == value; }

  [[nodiscard]] int value_of(Key key) const;
  [[nodiscard]] const AtenValue& meta(Key key) const { return tensors_[value_of(key)]; }
  [[nodiscard]] Value tensor(Key key) const { return tensor_of(argument(key)); }
  [[nodiscard]] Value tensor_of(const Argument& argument) const;
  [[nodiscard]] const Argument::List& list(Key key) const;
  [[nodiscard]] Values tensor_list(Key key) const;

  [[nodiscard]] bool flag(Key key) const { return has(key) && number(key) != 0; }
  [[nodiscard]] double number(Key key) const;
  [[nodiscard]] double number_or(Key key, double otherwise) const { return has(key) ? number(key) : otherwise; }
  [[nodiscard]] std::int64_t integer(Key key) const;
  [[nodiscard]] std::vector<std::int64_t> integers(Key key) const;
  [[nodiscard]] Expr size(Key key) const;
  [[nodiscard]] Shape sizes(Key key) const;
  [[nodiscard]] int dim(Key key, int rank) const { return wrap_dim(integer(key), rank); }
  [[nodiscard]] Dims dims(Key key, int rank) const;    // all of them for None or an empty list
  [[nodiscard]] std::string_view text(Key key) const;  // empty for None

  // A tensor or a scalar, promoted to `dtype`. An integer that does not fit wraps.
  [[nodiscard]] Value operand(Key key, DType dtype) const;
  // The same, but a half-precision tensor is rounded: for comparisons.
  [[nodiscard]] Value rounded(Key key, DType dtype) const;
  // The same as operand(), but declines a scalar that does not fit, which eager rejects.
  [[nodiscard]] Value checked(Key key, DType dtype) const;
  // An operand in the math type of the first result. A scalar does not pass through a half type.
  [[nodiscard]] Value math(Key key) const;
  // The type that eager promotes two operands to.
  [[nodiscard]] DType common_type(Key a, Key b) const;

  [[nodiscard]] Value constant(Scalar value, DType dtype, const Shape& sizes = {}) const;
  [[nodiscard]] Value zeros(std::size_t k = 0) const;  // like the k-th result
  [[nodiscard]] Value index(const Expr& value, const Shape& sizes = {}) const;

 private:
  [[nodiscard]] Expr size_of(const Argument& argument) const;

  Tensors& tensors_;
  const AtenNode& node_;
};

}  // namespace flyback
