// How a kernel's accesses move through memory, which both back ends choose their loops by.
#pragma once

#include <optional>

#include "ir/dependence.h"
#include "ir/loop.h"

namespace flyback {

// How far `index` moves for a step along `axis`: nothing if the axis stands under a division, a bound or a product.
std::optional<Expr> stride_along(const Expr& index, int axis);

// One Load or Write.
struct Access {
  int buffer = -1;
  Expr index;
  double bytes = 0;  // the distinct bytes that it touches, by the hints
  bool is_write = false;
  bool is_guarded = false;
};

std::vector<Access> accesses_of(const Kernel& kernel);

struct AccessPattern {
  // The axis to lay vector lanes along: the last reduced axis (a row reduction or a scan) or the last other one
  // (pointwise, or a column reduction). -1 with no axes.
  int vector_axis = -1;
  // With no reduced axes: another axis, along which some large access is contiguous though it is not along the first.
  int transposed_axis = -1;
};

AccessPattern access_pattern(const Kernel& kernel);

// How an index behaves across `lanes` neighbours along an axis, the first of which is `shift` before a multiple of
// `lanes`.
enum class LaneUse : std::uint8_t { Uniform, Contiguous, Scattered };

class Lanes {
 public:
  Lanes(const Kernel& kernel, int axis, int lanes, Expr shift = 0);

  [[nodiscard]] int count() const { return lanes_; }
  [[nodiscard]] int axis() const { return axis_; }
  [[nodiscard]] const Expr& extent() const { return extent_; }
  [[nodiscard]] LaneUse use(const Expr& index) const;
  [[nodiscard]] bool is_uniform(int instr) const { return uniform_[static_cast<std::size_t>(instr)]; }
  [[nodiscard]] bool is_uniform(const std::vector<Expr>& guard) const;
  // Whether the first lane's index is always a multiple of `elements`.
  [[nodiscard]] bool starts_at_multiple(const Expr& index, int elements) const;

 private:
  [[nodiscard]] Expr spread(const Expr& index) const;
  [[nodiscard]] bool varies(const Expr& spread_index) const;

  int axis_;
  int lanes_;
  Expr extent_;
  Expr shift_;
  std::vector<bool> uniform_;
};

}  // namespace flyback
