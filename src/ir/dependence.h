// What each value of a kernel depends on.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/loop.h"

namespace flyback {

using AxisSet = std::uint64_t;
constexpr AxisSet axis_bit(int axis) { return AxisSet{1} << axis; }

// The instructions that `instr` needs: its operands, and those that its index and guard mention.
std::vector<int> inputs_of(const Instr& instr);
std::vector<int> inputs_of(const Write& write);

// A kernel with reduced axes runs as passes over them. Pass p computes the Reduces of depth p + 1, and makes the writes
// that vary with a reduced axis and have depth p. A value of depth d that varies with no reduced axis can be computed
// once, between pass d - 1 and pass d.
class Dependence {
 public:
  explicit Dependence(const Kernel& kernel);

  // The axes that a value may vary with. A Reduce varies with none of the reduced ones.
  [[nodiscard]] AxisSet axes(int instr) const { return axes_[static_cast<std::size_t>(instr)]; }
  [[nodiscard]] AxisSet axes(const Expr& index) const;
  [[nodiscard]] AxisSet reduced_axes() const { return reduced_; }
  [[nodiscard]] bool varies_in_pass(int instr) const { return (axes(instr) & reduced_) != 0; }
  [[nodiscard]] bool varies_in_pass(const Write& write) const { return (axes(write.index) & reduced_) != 0; }

  // The longest chain of Reduces that leads to a value, its own included.
  [[nodiscard]] int depth(int instr) const { return depth_[static_cast<std::size_t>(instr)]; }
  [[nodiscard]] int depth(const Write& write) const;

  [[nodiscard]] int passes() const { return passes_; }  // 0 with no reduced axes

 private:
  std::vector<AxisSet> axes_;
  std::vector<int> depth_;
  AxisSet reduced_ = 0;
  int passes_ = 0;
};

}  // namespace flyback
